"""Sorting a scatter's entries by the row that they go to."""
