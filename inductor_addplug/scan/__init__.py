"""Scans: running combinations of several values along one axis, in either direction."""

from ..sites.scan import is_scan
from .lower import claim

__all__ = ["claim", "is_scan"]
