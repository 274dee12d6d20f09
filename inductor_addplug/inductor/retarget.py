"""Stand-ins for ATen operators. Only nodes that we retarget reach our lowerings."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch._inductor import ir, lowering
from torch._inductor.fx_passes import reinplace
from torch._inductor.utils import should_fallback_by_default
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from ..graph.nodes import is_layout_read, value
from ..report import Refusal
from ..workarounds.padded_outputs import keep_outputs_unpadded

Lowered = Callable[[Any], Any]  # from an argument of the node to its IR
Lowering = Callable[[Lowered], Any]


def obstacle(node: Node) -> Refusal | None:
    """Why the node must keep its target. Stock's fallbacks and later passes skip a stand-in."""
    tensors = tree_leaves([source.meta.get("val") for source in (node, *node.all_input_nodes)])
    if len({t.device for t in tensors if isinstance(t, torch.Tensor) and t.ndim}) > 1:
        return Refusal("its operands are on different devices")
    if lowering.fallback_node_due_to_unsupported_type(node):
        return Refusal("Inductor has no kernels for the type of an operand")
    return left_to_aten(node)


def left_to_aten(node: Node) -> Refusal | None:
    is_marked = "should_fallback" in node.meta or "fallback_to_eager" in node.meta.get("custom", ())
    if is_marked or should_fallback_by_default(node):
        return Refusal("Inductor is set to leave it to ATen")
    return None


def retarget(
    node: Node,
    lower: Lowering,
    lower_in_place: Lowering | None = None,
    ordering: Node | None = None,
) -> None:
    """`lower_in_place` is used if Inductor proves that the first argument may be overwritten.

    An `ordering` becomes one more argument of the node.
    """
    if ordering:
        node.update_kwarg("ordering", ordering)
    node.meta["addplug"] = tree_leaves((node.args, node.kwargs)), (lower, lower_in_place)
    node.target = _stand_in(node.target, "either" if lower_in_place else "functional")


@functools.cache
def _stand_in(op: Any, kind: Literal["functional", "either", "in_place"]) -> Callable[..., Any]:
    def stand_in(*args: Any, ordering: Any = None, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def lower(*args: Any, **kwargs: Any) -> Any:
        keep_outputs_unpadded()
        node = V.graph.current_node
        claimed, builders = node.meta["addplug"]
        # By position, because later passes may have replaced the nodes that we saw.
        pairs = zip(claimed, tree_leaves((args, kwargs)), strict=True)
        values = {argument: lowered for argument, lowered in pairs if isinstance(argument, Node)}
        # Inductor's rules for half precision ask which device the code is for.
        with V.graph.set_current_device(tree_leaves(node.meta["val"])[0].device):
            result = builders[kind == "in_place"](lambda arg: map_arg(arg, values.__getitem__))
            return _with_visible_layouts(node, result)

    stand_in.__name__ = stand_in.__qualname__ = op.__name__.split(".")[0]
    vars(stand_in)["stands_for"] = op
    lowering.lowerings[stand_in] = lower
    if kind == "either":
        reinplace.inplaceable_ops[stand_in] = reinplace.InplaceableOp(_stand_in(op, "in_place"), 0)
    return stand_in


def _with_visible_layouts(node: Node, result: Any) -> Any:
    """Stores what `as_strided` reads through a view. If it were lazy, stock would copy the view."""
    if isinstance(result, list | tuple):
        parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        return type(result)(
            _with_visible_layouts(parts[number], part) if number in parts else part
            for number, part in enumerate(result)
        )
    if is_layout_read(node):
        return ir.ExternKernel.require_exact_strides(result, value(node).stride())
    return result
