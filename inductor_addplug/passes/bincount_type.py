"""`bincount` where torch traces it with the dtype of its ids, as 2.11 does.

Whatever reads the result would then take its bits for another type. Only a count of int64 ids is
traced rightly, so other calls are made from that.
"""

import torch
from torch.fx import Node

from ..graph.captured import example, is_plain, name_of
from ..graph.shapes import is_empty, same_sizes

INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
_OF_THE_RESULT = "example_value", "unbacked_bindings"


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

    def call(name: str, *args: object, **kwargs: object) -> Node:
        made = node.graph.call_method(name, args, kwargs)
        made.meta = {k: v for k, v in node.meta.items() if k not in _OF_THE_RESULT}
        return made

    with node.graph.inserting_before(node):
        index = call("long", given["input"])
    node.op, node.target, node.args = "call_function", torch.bincount, (index,)
    node.kwargs = {"minlength": given.get("minlength", 0)}
    if weights is not None:
        users = list(node.users)
        with node.graph.inserting_before(node.next):
            zeros = call("new_zeros", node, call("size", node), dtype=dtype)
            sums = call("index_add", zeros, 0, index, call("to", given["weights"], dtype))
        node.replace_all_uses_with(sums, users.__contains__)
