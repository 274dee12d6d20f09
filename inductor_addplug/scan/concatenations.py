"""Concatenations that are computed inside the loads of a scan."""

import torch
from torch._inductor import lowering
from torch.fx import Node

from ..graph.nodes import arguments, is_pointwise, value
from ..graph.shapes import is_empty
from ..inductor.retarget import obstacle, retarget

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_INLINED_PARTS = 3


def inline_concatenations(scan: Node) -> None:
    """Stock would store a `cat` that only this scan reads."""
    pending = list(scan.all_input_nodes)
    while pending:
        node = pending.pop()
        if len(node.users) != 1:
            continue
        if node.target is aten.cat.default and _is_simple_cat(node) and not obstacle(node):
            _inline(node)
        elif is_pointwise(node) or node.target in (aten.slice.Tensor, prims.rev.default):
            pending += node.all_input_nodes


def _is_simple_cat(cat: Node) -> bool:
    parts = [value(part) for part in cat.args[0]]
    alike = all(part.dtype == value(cat).dtype and not is_empty(part.shape) for part in parts)
    return alike and len(parts) <= _MOST_INLINED_PARTS


def _inline(cat: Node) -> None:
    parts, axis = cat.args[0], arguments(cat)["dim"] % value(cat).ndim
    retarget(cat, lambda lowered: lowering.pointwise_cat(lowered(parts), axis))
