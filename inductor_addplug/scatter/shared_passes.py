"""Sums over one ordering that read the same messages, and so share one pass over them."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ..graph.nodes import has_gaps, is_alias
from ..graph.shapes import same_sizes
from ..hardware.targets import Gpu
from ..inductor.retarget import Lowered, retarget
from ..passes.siblings import group_siblings, merge_calls
from ..sites.scatter import ScatterSite
from .operands import Operands, Tensors
from .plan import Segments
from .siblings import messages_of
from .sort.nodes import SharedOrdering
from .strategies.segmented import sum_segments


def claim_shared_passes(
    sites: Sequence[ScatterSite], plan: Segments, shared: SharedOrdering, gpu: Gpu
) -> dict[Node, Node]:
    """For each site that shares a pass, the node that stands for all of that pass."""

    def fits(group: Sequence[ScatterSite]) -> bool:
        first, last = group[0], group[-1]
        is_alike = same_sizes(first.shape, last.shape) and first.order == last.order
        common = messages_of(first) & messages_of(last)
        # A factor that is only spread over the columns costs little to read twice.
        shares_rows = any(not (is_alias(node) and has_gaps(node)) for node in common)
        is_few = len(group) <= gpu.costs.sums_in_a_pass
        return is_few and is_alike and first.columns == last.columns and shares_rows

    merged: dict[Node, Node] = {}
    for group in group_siblings(sites, fits):
        if len(group) > 1:
            node = merge_calls([site.node for site in group])
            lower = functools.partial(_lower, group, plan, shared, gpu)
            retarget(node, lower, ordering=shared.node)
            merged |= {site.node: node for site in group}
    return merged


def _lower(
    sites: Sequence[ScatterSite], plan: Segments, shared: SharedOrdering, gpu: Gpu, lowered: Lowered
) -> list[Any]:
    sums = [Operands(site, Tensors.of(site, lowered), gpu) for site in sites]
    return sum_segments(sums, plan, shared.read(lowered))
