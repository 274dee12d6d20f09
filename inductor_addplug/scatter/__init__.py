"""Scatters: `out[row(entry), column] ⊕= value(entry, column)`."""

from .lookups import claim_bags, is_bag
from .lower import claim
from .spellings import is_scatter

__all__ = ["claim", "claim_bags", "is_bag", "is_scatter"]
