"""Adds: pointwise kernels that stock has fused, rendered in frames that always vectorise."""

from .lower import is_add, pointwise_launch

__all__ = ["is_add", "pointwise_launch"]
