"""Scatters: `out[row(entry), column] ⊕= value(entry, column)`."""

from ..sites.scatter_forms import is_scatter
from .lower import claim
from .strategies.embedding_bag import claim_bags, is_bag

__all__ = ["claim", "claim_bags", "is_bag", "is_scatter"]
