"""Scans: running combinations of several values along one axis, in either direction."""

from .lower import claim
from .summed.choosing import plan_recomputation

__all__ = ["claim", "plan_recomputation"]
