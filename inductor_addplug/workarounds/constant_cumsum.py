"""Stock's pattern for the cumsum of a constant ignores `dtype=`, and fails on 0-d tensors."""

import torch
from torch.fx import Graph, Node

from . import faults

aten = torch.ops.aten


def endangered_cumsums(graph: Graph) -> list[Node]:
    """Those that we must claim before stock's patterns run."""
    cumsums = graph.find_nodes(op="call_function", target=aten.cumsum.default)
    of_constants = [node for node in cumsums if node.args[0].target is aten.full.default]
    return of_constants if faults.CONSTANT_CUMSUM.is_present else []
