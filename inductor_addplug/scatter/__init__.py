"""Scatters: `out[row(entry), column] ⊕= value(entry, column)`."""

from .lower import claim
from .spellings import is_scatter

__all__ = ["claim", "is_scatter"]
