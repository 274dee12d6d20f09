"""Atomic scatters that run in one launch: those into one target, and those of the same messages."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch.fx import Node

from ..graph.laziness import fused_operands
from ..graph.nodes import accumulator_type, arguments, context_of, uniform_value, value
from ..graph.shapes import memory_order, numel_hint, same_sizes
from ..hardware.targets import Gpu
from ..inductor.retarget import Lowered, retarget
from ..passes.siblings import group_siblings, merge_nodes
from ..sites.scatter import ScatterSite
from .operands import Operands, Tensors
from .plan_types import Atomics, ScatterPlan
from .strategies.atomic import add_atomically


@dataclass
class _Chain:
    """Scatters into one target, of which only the last result is wanted."""

    sites: list[ScatterSite]
    plan: Atomics
    nodes: list[Node]  # the scatters, and the adds that join their results

    @property
    def node(self) -> Node:
        return self.nodes[-1]


def claim_siblings(
    sites: Sequence[ScatterSite],
    plans: Mapping[Node, ScatterPlan],
    in_place: Mapping[Node, Any],
    gpu: Gpu,
) -> list[ScatterSite]:
    """Returns the sites that have no sibling."""

    def fits(chains: Sequence[_Chain]) -> bool:
        is_few = sum(len(chain.sites) for chain in chains) <= gpu.costs.siblings_in_a_launch
        first, last = chains[0].sites[0], chains[-1].sites[0]
        return is_few and _tile_alike(first, last) and bool(messages_of(first) & messages_of(last))

    chains: dict[Node, _Chain] = {}
    for site in sites:
        plan = plans[site.node]
        is_ours = isinstance(plan, Atomics) and not plan.in_stock_loop
        if not is_ours or not site.base or _extend(chains, site, gpu):
            continue
        if not in_place.get(site.node):  # An update in place saves more than a shared launch.
            chains[site.node] = _Chain([site], cast(Atomics, plan), [site.node])
    merged = set()
    for group in group_siblings(sorted(chains.values(), key=lambda chain: chain.node), fits):
        if len(group) > 1 or len(group[0].sites) > 1:
            merged |= {site.node for chain in group for site in chain.sites}
            _merge(group, gpu)
    return [site for site in sites if site.node not in merged]


def _extend(chains: dict[Node, _Chain], site: ScatterSite, gpu: Gpu) -> bool:
    """Appends the site to the chain that is its base, or to which its result is added."""
    earlier, nodes = site.node.args[0], [site.node]
    if earlier not in chains and uniform_value(site.base) == 0 and (add := _sole_add(site.node)):
        (earlier,) = (operand for operand in add.args if operand is not site.node)
        nodes.append(add)
    chain = chains.get(earlier)
    if not chain or len(chain.sites) >= gpu.costs.siblings_in_a_launch:
        return False
    # The earlier result must serve nothing else, not even as this scatter's own messages.
    operands = site.source, *(index.node for index in site.indices)
    if len(earlier.users) > 1 or earlier in operands or not _has_one_target(chain.sites[0], site):
        return False
    chain.sites.append(replace(site, base=chain.sites[0].base))
    chain.nodes += nodes
    chains[chain.node] = chains.pop(earlier)
    return True


def _sole_add(node: Node) -> Node | None:
    """The node's only user, if that adds it to another tensor and changes nothing else."""
    if [user.target for user in node.users] != [torch.ops.aten.add.Tensor]:
        return None
    (add,) = node.users
    if arguments(add)["alpha"] != 1 or len(add.all_input_nodes) != 2:
        return None
    ours, total = value(node), value(add)
    is_alike = same_sizes(ours.shape, total.shape) and memory_order(ours) == memory_order(total)
    return add if is_alike and context_of(add) == context_of(node) else None


def _has_one_target(first: ScatterSite, site: ScatterSite) -> bool:
    are_sums = all(one.combiner == "sum" and one.include_self for one in (first, site))
    is_alike = same_sizes(first.output.shape, site.output.shape) and first.order == site.order
    is_alike &= (first.output.dtype, first.columns) == (site.output.dtype, site.columns)
    return are_sums and is_alike and _tile_alike(first, site)


def _tile_alike(first: ScatterSite, site: ScatterSite) -> bool:
    def traits(one: ScatterSite) -> Any:
        dtype = one.output.dtype
        kind = one.combiner, one.include_self, accumulator_type(dtype), dtype == torch.bool
        return kind, context_of(one.node)

    sizes = ([one.entry_count, one.column_count] for one in (first, site))
    return traits(first) == traits(site) and same_sizes(*sizes)


def messages_of(site: ScatterSite) -> set[Node]:
    """The tensors from which the site reads a value for each element that it sends."""
    least = numel_hint(site.iteration_shape)
    sources = [site.source, *fused_operands([site.source])] if isinstance(site.source, Node) else []
    fakes = {node: node.meta.get("val") for node in sources}
    return {
        n for n, fake in fakes.items() if torch.is_tensor(fake) and numel_hint(fake.shape) >= least
    }


def _merge(chains: Sequence[_Chain], gpu: Gpu) -> None:
    def calls(chain: _Chain) -> Any:
        nodes = [site.node for site in chain.sites]
        return chain.sites[0].base, [(n.target, n.args[1:], n.kwargs) for n in nodes]

    shared = merge_nodes([chain.node for chain in chains], _in_turn, tuple(map(calls, chains)))
    retarget(shared, functools.partial(_lower, chains, gpu))
    for chain in chains:
        for node in reversed(chain.nodes[:-1]):
            node.graph.erase_node(node)


def _in_turn(*chains: Any) -> list[Any]:
    """What the merged node means."""
    return [
        functools.reduce(lambda target, call: call[0](target, *call[1], **call[2]), calls, base)
        for base, calls in chains
    ]


def _lower(chains: Sequence[_Chain], gpu: Gpu, lowered: Lowered) -> list[Any]:
    return add_atomically(
        [
            ([Operands(site, Tensors.of(site, lowered), gpu) for site in chain.sites], chain.plan)
            for chain in chains
        ]
    )
