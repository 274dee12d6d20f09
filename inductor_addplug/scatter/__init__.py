"""Scatters: `out[row(entry), column] ⊕= value(entry, column)`."""

from .lower import claim
from .strategies.embedding_bag import claim_bags

__all__ = ["claim", "claim_bags"]
