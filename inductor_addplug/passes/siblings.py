"""Which sites may share a launch, and the one node that then stands for them."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._inductor import inductor_prims
from torch._ops import HigherOrderOperator
from torch.fx import Node

from ..graph.nodes import ancestors, context_of, reached, value

# Inductor's own random numbers are pure functions of a seed.
_SEEDED_DRAWS = (inductor_prims.lookup_seed, inductor_prims.random, inductor_prims.randint)


class _HasNode(Protocol):
    @property
    def node(self) -> Node: ...


Site = TypeVar("Site", bound=_HasNode)


def group_siblings(
    sites: Sequence[Site], fits: Callable[[Sequence[Site]], bool]
) -> Iterator[list[Site]]:
    """The caller must merge each group before it asks for the next, as that adds dependencies."""
    waiting = list(sites)
    while waiting:
        yield _take_group(waiting, fits)


def merge_nodes(nodes: Sequence[Node], function: Callable[..., Any], args: Any) -> Node:
    """A call that gives all the nodes' values, from which each then takes its own."""
    # Inductor sorts the graph after our pass, which moves this node below all its inputs.
    with nodes[0].graph.inserting_before(nodes[0]):
        shared = nodes[0].graph.call_function(function, args)
    shared.meta = nodes[0].meta | {"val": list(map(value, nodes))}
    for number, node in enumerate(nodes):
        node.target, node.args, node.kwargs = operator.getitem, (shared, number), {}
    return shared


def merge_calls(nodes: Sequence[Node]) -> Node:
    """The same, for nodes of which none needs another."""
    return merge_nodes(nodes, _together, tuple((n.target, n.args, n.kwargs) for n in nodes))


def _together(*calls: Any) -> list[Any]:
    return [op(*args, **kwargs) for op, args, kwargs in calls]


def can_delay(first: Node, last: Node, delayed: Collection[Node]) -> bool:
    """Whether these nodes may wait for the last. A random draw that is not among them stays put."""

    def matters(node: Node) -> bool:
        is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        return _has_side_effect(node) and (node in delayed or not is_draw)

    return not any(matters(node) for node in first.graph.nodes if first < node < last)


def _take_group(waiting: list[Site], fits: Callable[[Sequence[Site]], bool]) -> list[Site]:
    """The first site, and others that fit with it and neither feed it nor need it."""
    group = [first := waiting.pop(0)]
    related, movable = _lineage(first.node), _between_side_effects(first.node)
    for site in list(waiting):
        if site.node in related or site.node not in movable:
            continue
        if context_of(site.node) == context_of(first.node) and fits([*group, site]):
            group.append(site)
            related |= _lineage(site.node)
            waiting[:] = [other for other in waiting if other is not site]
    return group


def _between_side_effects(node: Node) -> set[Node]:
    """The nodes that follow this one before the next side effect, such as a random draw.

    Grouping delays whatever needs the earlier site, which is harmless only among these.
    """
    following = set()
    while (node := node.next).op != "output" and not _has_side_effect(node):
        following.add(node)
    return following


def _has_side_effect(node: Node) -> bool:
    if node.op != "call_function" or node.target in _SEEDED_DRAWS:
        return False
    is_collective = "c10d" in getattr(node.target, "namespace", "")
    return (
        is_collective
        or node.is_impure()
        or (
            isinstance(node.target, HigherOrderOperator)
            and (node.target is not associative_scan_op)
        )
    )


def _lineage(node: Node) -> set[Node]:
    """All that the node needs, and all that needs it."""
    return ancestors(node).union(reached(node.users, lambda later: later.users))
