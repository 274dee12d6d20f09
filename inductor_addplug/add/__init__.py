"""Adds: pointwise kernels that stock has fused, rendered in templates that always vectorise."""

from .lower import pointwise_launch

__all__ = ["pointwise_launch"]
