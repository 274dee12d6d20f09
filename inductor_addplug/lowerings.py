"""The operators that we take on a GPU, each handed to its family."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from . import add, npu_backend, report, scan, scatter
from .graph.nodes import value
from .hardware.targets import Ascend, Gpu, target_of
from .inductor.launch import Launch
from .passes.extremes import store_compared_operands
from .passes.rematerialize import recompute_gathers, save_before_overwriting, save_with_true_strides
from .report import Refusal
from .settings import Settings

aten = torch.ops.aten


def plan_backward(graph: Graph, settings: Settings) -> None:
    def ours(family: str, belongs: Callable[[Node], bool]) -> list[Node]:
        nodes = filter(belongs, graph.nodes)
        return [node for node in nodes if isinstance(_target(family, node, settings), Gpu)]

    scatters, scans = ours("scatter", scatter.is_scatter), ours("scan", scan.is_scan)
    store_compared_operands([*scatters, *scans])
    save_with_true_strides(scatters)
    recompute_gathers(scatters)
    if scatters or scans:
        save_before_overwriting(graph)


def claim_early(graph: Graph, settings: Settings) -> None:
    npu_backend.claim(graph, settings)
    # Stock's pattern for the cumsum of a constant ignores `dtype=`, and fails on 0-d tensors.
    nodes = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.cumsum.default)
        if node.args[0].target is aten.full.default
    ]
    for node in nodes:  # one by one, since only the later pass may reorder the graph
        if isinstance(target := _target("scan", node, settings), Gpu):
            scan.claim([node], target, settings)


def claim(graph: Graph, settings: Settings) -> None:
    for target, nodes in _sites("scatter", scatter.is_scatter, graph, settings).items():
        scatter.claim(nodes, target, settings)
    for target, nodes in _sites("scatter", scatter.is_bag, graph, settings).items():
        scatter.claim_bags(nodes, target, settings)
    for target, nodes in _sites("scan", scan.is_scan, graph, settings).items():
        scan.claim(nodes, target, settings)
    # The adds that are left wait for stock's fusion, and then come to `frame`.
    _sites("add", add.is_add, graph, settings)


def frame(nodes: Sequence[Any], host: str | None, settings: Settings) -> Launch | None:
    if not nodes or "add" in settings.disable:
        return None
    if not isinstance(target_of(nodes[0].get_device(), settings), Gpu):
        return None
    return add.pointwise_launch(nodes, host, settings)


def _sites(
    family: str, belongs: Callable[[Node], bool], graph: Graph, settings: Settings
) -> dict[Gpu, list[Node]]:
    """The family's nodes by their target. Those that have none are reported."""
    sites = defaultdict(list)
    for node in filter(belongs, graph.nodes):
        target = _target(family, node, settings)
        if isinstance(target, Refusal):
            report.record(node, None, target.reason)
        elif isinstance(target, Gpu):  # on Ascend it has been decided already
            sites[target].append(node)
    return sites


def _target(family: str, node: Node, settings: Settings) -> Gpu | Ascend | Refusal:
    target = target_of(tree_leaves(value(node))[0].device, settings)
    if family in settings.disable and not isinstance(target, Ascend):
        return Refusal.disabled(family)
    return target
