"""`bincount` where torch traces it with the dtype of its ids, as 2.11 does.

Whatever reads the result would then take its bits for another type. Only a count of int64 ids is
traced rightly, so other calls are made from that.
"""

import torch
from torch.fx import Node

from ..graph.captured import call_like, example, is_plain, name_of
from ..graph.shapes import is_empty, same_sizes

aten = torch.ops.aten

INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


def bincount_type(weights: torch.Tensor | None) -> torch.dtype:
    if weights is None:
        return torch.int64
    return torch.float32 if weights.dtype == torch.float32 else torch.float64


def correct_bincount(node: Node) -> None:
    if name_of(node) != "bincount":
        return
    given = dict(zip(("input", "weights", "minlength"), node.args, strict=False)) | dict(
        node.kwargs
    )
    ids, weights = example(given.get("input")), example(given.get("weights"))
    dtype = bincount_type(weights)
    if not is_plain(ids) or ids.dtype not in INTEGERS or example(node).dtype == dtype:
        return
    if weights is not None:
        # Eager has no gradient for weights, and gives int64 if there are none.
        is_usual = is_plain(weights) and not weights.requires_grad and not weights.is_complex()
        is_read = any(user.op != "output" for user in node.users)
        fits = same_sizes(weights.shape, ids.shape) and weights.device == ids.device
        if not (is_usual and is_read and fits) or is_empty(ids.shape):
            return

    with node.graph.inserting_before(node):
        index = call_like(node, aten.to.dtype, given["input"], torch.int64)
    node.op, node.target, node.args = "call_function", torch.bincount, (index,)
    node.kwargs = {"minlength": given.get("minlength", 0)}
    if weights is not None:
        users = list(node.users)
        with node.graph.inserting_before(node.next):
            zeros = call_like(node, torch.zeros_like, node, dtype=dtype)
            terms = call_like(node, aten.to.dtype, given["weights"], dtype)
            sums = call_like(node, torch.index_add, zeros, 0, index, terms)
        node.replace_all_uses_with(sums, users.__contains__)
