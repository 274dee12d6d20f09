"""Scans: running combinations of several values along one axis, in either direction."""

from .lower import claim

__all__ = ["claim"]
