"""Adds: pointwise kernels that stock has fused, rendered in frames that always vectorise."""

from .lower import frame, is_add

__all__ = ["frame", "is_add"]
