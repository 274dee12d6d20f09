"""Scatters that share one pass over an ordering: a softmax, or sums of the same messages."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from ..graph.nodes import has_gaps, is_alias
from ..graph.shapes import same_sizes
from ..hardware.targets import Gpu
from ..inductor.retarget import Lowered, retarget
from ..passes.siblings import group_siblings, merge_calls
from ..passes.softmax import EdgeSoftmax, with_dot_products
from ..sites.scatter import ScatterSite, by_destinations
from .operands import Operands, Tensors
from .plan_types import Segments
from .siblings import messages_of
from .sort.nodes import SharedOrdering
from .strategies.segmented import sum_segments
from .strategies.softmax import claim_softmax
from .tiling import MOST_COLUMNS


def claim_shared_passes(
    softmaxes: Sequence[EdgeSoftmax],
    sites: Sequence[ScatterSite],
    plans: Mapping[Node, Any],
    orderings: Mapping[Node, SharedOrdering],
    gpu: Gpu,
) -> dict[Node, Node]:
    """For each site that shares a pass, the node that stands for all of that pass."""

    def may_share(site: ScatterSite) -> bool:
        plan = plans[site.node]
        return isinstance(plan, Segments) and plan.large and not (site.in_softmax or site.bag)

    hosts: dict[Node, Node] = {}
    for found in softmaxes:
        softmax, node = with_dot_products(found, MOST_COLUMNS), found.widest.node
        host = claim_softmax(softmax, plans[node], orderings[node], gpu)
        hosts |= dict.fromkeys(softmax.nodes, host)
    for sharing in by_destinations(filter(may_share, sites)):
        hosts |= _claim_siblings(sharing, plans, orderings[sharing[0].node], gpu)
    return hosts


def _claim_siblings(
    sites: Sequence[ScatterSite], plans: Mapping[Node, Any], shared: SharedOrdering, gpu: Gpu
) -> dict[Node, Node]:
    def fits(group: Sequence[ScatterSite]) -> bool:
        first, last = group[0], group[-1]
        is_alike = same_sizes(first.shape, last.shape) and first.order == last.order
        is_alike &= plans[first.node].detour == plans[last.node].detour
        common = messages_of(first) & messages_of(last)
        # A factor that is only spread over the columns costs little to read twice.
        shares_rows = any(not (is_alias(node) and has_gaps(node)) for node in common)
        is_few = len(group) <= gpu.costs.sums_in_a_pass
        return is_few and is_alike and first.columns == last.columns and shares_rows

    merged: dict[Node, Node] = {}
    for group in group_siblings(sites, fits):
        if len(group) > 1:
            node = merge_calls([site.node for site in group])
            lower = functools.partial(_lower, group, plans[group[0].node], shared, gpu)
            retarget(node, lower, ordering=shared.node)
            merged |= {site.node: node for site in group}
    return merged


def _lower(
    sites: Sequence[ScatterSite], plan: Segments, shared: SharedOrdering, gpu: Gpu, lowered: Lowered
) -> list[Any]:
    sums = [Operands(site, Tensors.of(site, lowered), gpu) for site in sites]
    return sum_segments(sums, plan, shared.read(lowered))
