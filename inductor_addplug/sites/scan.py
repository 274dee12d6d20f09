"""Each ATen spelling of a scan, read into a `ScanSite` together with what surrounds it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from .. import library
from ..graph.nodes import DTYPES, arguments, is_pointwise, value
from ..passes.closures import used_closure
from ..report import Refusal
from ..scan.problem import ScanSite

aten, prims = torch.ops.aten, torch.ops.prims

EXTREMES = (aten.cummax.default, aten.cummin.default)
COMBINES = {
    aten.cumsum.default: "sum",
    aten.cumprod.default: "prod",
    aten.logcumsumexp.default: "logsumexp",
    aten.cummax.default: "max",
    aten.cummin.default: "min",
}
_NEIGHBOURHOOD = 64  # how many nodes round a scan are looked at


def is_scan(node: Node) -> bool:
    return node.target in (*COMBINES, library.scan, associative_scan_op)


def read(node: Node) -> ScanSite | Refusal:
    outputs = tuple(tree_leaves(value(node)))
    if node.target is associative_scan_op:
        inputs, axis = tuple(map(value, node.args[1])), 0
        if len({str(tensor.shape) for tensor in inputs}) > 1:
            return Refusal("its inputs differ in shape; expand them to one")
    else:
        inputs = tuple(t for t in map(value, node.args) if isinstance(t, torch.Tensor))
        axis = arguments(node)["dim"] % max(inputs[0].ndim, 1)
        if node.target in EXTREMES and not any(user.args[1:] == (1,) for user in node.users):
            outputs = outputs[:1]
    if unsupported := [t.dtype for t in (*inputs, *outputs) if t.dtype not in DTYPES]:
        return Refusal(f"{unsupported[0]} is not supported")
    if node.target is aten.logcumsumexp.default and not inputs[0].is_floating_point():
        raise NotImplementedError(f"logcumsumexp is not implemented for {inputs[0].dtype}")

    flipped = _is_flipped_later(node, axis)
    around = islice(_surroundings(node), _NEIGHBOURHOOD)
    beside_reduction = any(_reduces(near, tuple(inputs[0].shape), axis) for near in around)
    # Beside its outputs, a state holds gates, flags and the outside values of a function.
    is_custom = node.target is associative_scan_op
    extra_words = 1 + len(used_closure(node)) if is_custom else len(inputs) - 1
    return ScanSite(node, inputs, outputs, axis, flipped, beside_reduction, extra_words)


def _is_flipped_later(node: Node, axis: int) -> bool:
    queue = [(user, axis) for user in node.users]
    for user, along in islice(queue, _NEIGHBOURHOOD):
        if user.target is prims.rev.default and along in user.args[1]:
            return True
        if user.target is aten.permute.default:
            axes = [a % len(user.args[1]) for a in user.args[1]]
            queue += [(next_user, axes.index(along)) for next_user in user.users]
        elif is_pointwise(user):
            queue += [(next_user, along) for next_user in user.users]
    return False


def _surroundings(start: Node) -> Iterator[Node]:
    """Nodes that only pointwise nodes separate from `start` or its inputs, the nearest first."""
    seen, queue = {start}, [start]
    for node in queue:
        sources = node.all_input_nodes
        for near in (*node.users, *sources, *(user for s in sources for user in s.users)):
            if near not in seen:
                seen.add(near)
                yield near
                if is_pointwise(near):
                    queue.append(near)


def _reduces(node: Node, shape: tuple[Any, ...], axis: int) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.is_view or not node.args:
        return False
    source, results = value(node.args[0]), tree_leaves(node.meta.get("val"))
    if not results or not all(isinstance(t, torch.Tensor) for t in (source, results[0])):
        return False
    before, after = shape[:axis], shape[axis + 1 :]
    reduced = str((*before, *after)), str((*before, 1, *after))
    return str(tuple(source.shape)) == str(shape) and str(tuple(results[0].shape)) in reduced
