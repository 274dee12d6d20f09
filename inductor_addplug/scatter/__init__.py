"""Scatters: `out[row(entry), column] ⊕= value(entry, column)`."""

from .lower import claim
from .reshaped_inputs import write_back_into_reshapes
from .softmaxes import choose_softmaxes
from .sort.saving import claim_lone_sorts, follow_links, save_orderings
from .strategies.embedding_bag import claim_bags
from .totals import TOTALS, split_total, unsplit_gather

__all__ = [
    "TOTALS",
    "choose_softmaxes",
    "claim",
    "claim_bags",
    "claim_lone_sorts",
    "follow_links",
    "save_orderings",
    "split_total",
    "unsplit_gather",
    "write_back_into_reshapes",
]
