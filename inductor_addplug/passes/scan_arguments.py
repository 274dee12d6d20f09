"""The lag and the direction of `addplug::scan`, as the pads and flips that any scan can fuse."""

import torch
from torch.fx import Node

from .. import library
from ..graph.building import call, replace
from ..graph.nodes import value
from ..graph.shapes import is_empty

aten, prims = torch.ops.aten, torch.ops.prims


def spell_out_lag(scan: Node) -> None:
    """Moves the gates and the starts one step on, so that each step reads its own."""
    x, axis, combine, gate, starts, reverse, lagged = scan.args

    def moved(node: Node | None) -> Node | None:
        if node is None or not lagged or is_empty(value(node).shape):
            return node
        padding = library.one_step_padding(value(node).ndim, axis, at_end=reverse)
        padded = call(scan, scan, aten.constant_pad_nd.default, node, padding, 0)
        return call(
            scan, scan, aten.slice.Tensor, padded, axis, *((1, None) if reverse else (0, -1))
        )

    scan.args = x, axis, combine, moved(gate), moved(starts), reverse, False


def spell_out_direction(scan: Node) -> Node:
    """Returns the forward scan that stands in this one's place. It must have no lag."""
    x, axis, combine, gate, starts, reverse, _ = scan.args
    if not reverse:
        return scan

    def flip(node: Node) -> Node:
        return call(scan, scan, prims.rev.default, node, [axis])

    operands = flip(x), axis, combine, gate and flip(gate), starts and flip(starts), False, False
    forward = call(scan, scan, library.scan, *operands)
    replace(scan, flip(forward))
    return forward
