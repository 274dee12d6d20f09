"""What the partitioner must save for backward, where stock would recompute or save it wrongly."""

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.building import call, evaluate
from ..graph.laziness import fused_gathers, fused_operands, is_read_by_backward
from ..graph.nodes import (
    aliases,
    has_gaps,
    has_true_strides,
    in_backward,
    is_alias,
    readers,
    reads_layout,
    value,
    viewed,
)
from ..graph.shapes import is_one, memory_order, numel_hint, size_hint
from . import faults

aten = torch.ops.aten


def save_with_true_strides(scatters: Sequence[Node]) -> None:
    """Stock would save an operand with the strides of its fake tensor, or with frozen ones."""
    tables = [gather.args[0] for gather in fused_gathers(scatters)]
    wrong = [n for n in fused_operands(scatters) if _has_false_strides(n) and not is_alias(n)]
    for node in dict.fromkeys([*wrong, *filter(_would_get_fixed_strides, tables)]):
        if is_read_by_backward(node):
            users = [user for user in node.users if not _shows_layout(user)]
            dense = _saved_copy(node)
            for user in users:
                user.replace_input_with(node, dense)
            for view in aliases(dense)[1:]:
                evaluate(view)


def _saved_copy(node: Node) -> Node:
    """It is dense, and keeps the order of the axes, which all later results follow."""
    place, shape = node.next, value(node).shape
    order = list(memory_order(value(node)))
    # A clone that changes no stride is dropped, so a dense tensor's axes of size one go last.
    if not has_gaps(node):
        order.sort(key=lambda axis: is_one(shape[axis]))
    turned = call(place, node, aten.permute.default, node, order)
    copy = call(place, node, aten.clone.default, turned, memory_format=torch.contiguous_format)
    copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return call(place, node, aten.permute.default, copy, [*map(order.index, range(len(order)))])


def save_before_overwriting(graph: Graph) -> None:
    """Stock recomputes from an input that the forward has since overwritten."""
    if not faults.RECOMPUTE_AFTER_OVERWRITE.is_present:
        return
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        for reader in readers(copy.args[0]):
            if reader is not copy and reader.meta.get("partitioner_tag") == "is_forward":
                reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _has_false_strides(node: Node) -> bool:
    """Only a stride of zero loses elements. Gaps between them do no harm."""
    fake = node.meta.get("val")
    repeats = isinstance(fake, torch.Tensor) and 0 in map(size_hint, fake.stride())
    return faults.SAVED_FALSE_STRIDES.is_present and repeats and not has_true_strides(node)


def _would_get_fixed_strides(node: Node) -> bool:
    """Inductor may lay out a slice with an axis of size one otherwise than its fake tensor.

    Backward is then compiled for the present values of its strides, though they can change.
    """
    if not faults.SAVED_FIXED_STRIDES.is_present or in_backward(node):
        return False
    part, whole = value(node).shape, value(viewed(node)).shape
    is_slice = numel_hint(part) < numel_hint(whole)
    return is_slice and any(map(is_one, part)) and not all(isinstance(size, int) for size in whole)


def _shows_layout(user: Node) -> bool:
    ends = [user, *(end for view in aliases(user) for end in view.users if is_alias(user))]
    return any(end.op == "output" or reads_layout(end) for end in ends)
