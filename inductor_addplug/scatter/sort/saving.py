"""Orderings that forward saves, because backward scatters by the same index.

In the joint graph, a sort goes before the forward's scatters, and a link to it after one scatter of
each side. The partitioner then saves the ordering like any other value that backward reads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...graph import building
from ...graph.nodes import context_of, in_backward, value
from ...graph.shapes import is_empty
from ...hardware.targets import Gpu
from ...settings import Settings
from ...sites.gathers import as_vector
from ...sites.scatter import ScatterSite, by_destinations
from ..plan import plan_scatters
from ..plan_types import Ordered
from ..problem import problem_of
from .nodes import SharedOrdering, insert_sort, read_sort, sort_index

_LINK = "addplug_ordering"


@torch.library.custom_op("addplug::_link_ordering", mutates_args=())
def _link(result: torch.Tensor, ordering: torch.Tensor, wraps: bool, stable: bool) -> torch.Tensor:
    """It runs only if compiled autograd hands the backward to another backend."""
    return _like(result).copy_(result)


@_link.register_fake
def _like(result: torch.Tensor, *_: Any) -> torch.Tensor:
    return result.new_empty_strided(result.shape, result.stride())


link_ordering = torch.ops.addplug._link_ordering.default


def save_orderings(sites: Sequence[ScatterSite], gpu: Gpu, settings: Settings) -> None:
    if not config.use_post_grad_passes:  # Nothing would lower the sort.
        return
    usable = (s for s in sites if s.is_flat and not s.is_empty and not is_empty(s.shape))
    for sharing in by_destinations(usable):
        plans = plan_scatters(list(map(problem_of, sharing)), gpu, settings)
        ordered = [s for s, plan in zip(sharing, plans, strict=True) if isinstance(plan, Ordered)]
        # A link wraps one tensor, and a serial `fetch_add` gives two.
        hosts = [site.node for site in ordered if torch.is_tensor(value(site.node))]
        if not hosts or in_backward(hosts[0]) or not in_backward(hosts[-1]):
            continue
        first = ordered[0]
        wraps = all(site.wraps for site in sharing if not in_backward(site.node))
        is_checkpointed = "ac_graph_id" in first.node.meta  # The user wants nothing of it saved.
        index = as_vector(first)
        if index and not is_checkpointed and _serves(sharing, wraps):
            ordering = insert_sort(first, [index], wraps, settings.deterministic)
            ordering.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            for scatter in (hosts[0], hosts[-1]):
                arguments = scatter, ordering, wraps, settings.deterministic
                link = building.call(scatter.next, scatter, link_ordering, *arguments)
                scatter.replace_all_uses_with(link, delete_user_cb=link.__ne__)


def follow_links(graph: Graph) -> None:
    """Turns each link into a mark on its scatter."""
    for link in graph.find_nodes(op="call_function", target=link_ordering):
        scatter, ordering, wraps, stable = link.args
        if ordering.op == "placeholder":
            scatter.meta[_LINK] = ordering, wraps, stable
        link.replace_all_uses_with(scatter)
        graph.erase_node(link)


def given_ordering(sharing: Sequence[ScatterSite], settings: Settings) -> Node | None:
    """The node that already holds an ordering for these sites, in the forward or the backward."""
    first = sharing[0]
    found = [site.node.meta.pop(_LINK) for site in sharing if _LINK in site.node.meta]
    for node in first.node.graph.find_nodes(op="call_function", target=sort_index):
        is_here = node.target is sort_index and context_of(node) == context_of(first.node)
        if is_here and read_sort(node).destinations == first.destinations:
            found.append((node, *node.args[-2:]))
    for node, wraps, stable in found:
        # Backward may be compiled in another mode than forward was.
        if _serves(sharing, wraps) and (stable or not settings.deterministic):
            return node
    return None


def claim_lone_sorts(graph: Graph, gpu_of: Callable[[Node], Any]) -> None:
    """Those that no scatter of the forward has taken, and so only the backward reads."""
    for node in graph.find_nodes(op="call_function", target=sort_index):
        if node.target is sort_index:  # The graph still finds a claimed node by its old target.
            SharedOrdering(node, read_sort(node), [], {}, gpu_of(node))


def _serves(sites: Sequence[ScatterSite], wraps: bool) -> bool:
    """A sort that wraps negative indices would hide them from a site that must refuse them."""
    return not wraps or all(site.wraps for site in sites)
