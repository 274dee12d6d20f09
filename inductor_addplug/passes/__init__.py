"""Rules over several nodes, applied before any site is claimed."""
