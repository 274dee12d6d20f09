"""Devices as data: what a plan may know about one, and what work costs on it."""
