"""Scatters: `out[row(entry), column] ⊕= value(entry, column)`."""

from .lower import claim
from .sort.saving import claim_lone_sorts, follow_links, save_orderings
from .strategies.embedding_bag import claim_bags

__all__ = ["claim", "claim_bags", "claim_lone_sorts", "follow_links", "save_orderings"]
