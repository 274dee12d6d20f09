"""Scans: running combinations of several values along one axis, in either direction."""

from .lower import claim
from .spellings import is_scan

__all__ = ["claim", "is_scan"]
