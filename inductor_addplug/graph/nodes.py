"""Reading the nodes of an ATen graph."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

aten, prims = torch.ops.aten, torch.ops.prims

Vertex = TypeVar("Vertex")

RESHAPES = (
    *(aten.view.default, aten.reshape.default, aten.alias.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_VIEWS = (*RESHAPES, aten.expand.default, aten.permute.default, aten.select.int, aten.slice.Tensor)
_LAYOUT_READERS = (
    *(aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype),
    *(aten.resize.default, aten.resize_as.default),
    *(aten.sym_stride.int, aten.sym_storage_offset.default),
)
GATHERS = (
    aten.index.Tensor,
    aten.index_select.default,
    aten.gather.default,
    aten.embedding.default,
)
FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
DTYPES = (*FLOAT_DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def value(argument: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for."""
    return argument.meta["val"] if isinstance(argument, Node) else argument


def device_of(node: Node) -> torch.device:
    """The device of the node's first result."""
    return next(fake for fake in tree_leaves(value(node)) if fake is not None).device


def arguments(node: Node) -> dict[str, Any]:
    """The arguments by their names in the operator's schema, defaults included."""
    schema = node.target._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def came_from(node: Node, *ops: str) -> bool:
    """Whether the node is, or was decomposed from, one of the named ATen operators."""
    # Names are compared, because torch before 2.16 records a copy of the operator.
    names = (str(op) for op in (node.target, node.meta.get("original_aten")))
    return any(name.startswith(f"aten.{op}.") for name in names for op in ops)


def is_pointwise(node: Node) -> bool:
    if node.target in (operator.getitem, prims.convert_element_type.default):
        return True
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_view(node: Node) -> bool:
    return node.target in _VIEWS


def fuses(node: Node) -> bool:
    """Whether Inductor computes the node's tensor lazily, inside whatever reads it."""
    return isinstance(node.meta.get("val"), torch.Tensor) and (is_view(node) or is_pointwise(node))


def viewed(node: Node) -> Node:
    """The node that made the storage which this one views."""
    while is_view(node) and _storage(node.args[0]) == _storage(node):
        node = node.args[0]
    return node


def _storage(node: Node) -> int:
    return value(node).untyped_storage()._cdata


def is_alias(node: Node) -> bool:
    """Whether the node shares memory with its first argument, by any kind of view."""
    maker = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(getattr(maker, "target", None), "is_view", False))


def aliases(node: Node) -> list[Node]:
    """The node and all views of it."""
    return reached([node], lambda source: filter(is_alias, source.users))


def readers(node: Node) -> list[Node]:
    """The nodes that use this one's memory, directly or through views."""
    return [user for alias in aliases(node) for user in alias.users if not is_alias(user)]


def reads_layout(node: Node) -> bool:
    """Whether the node's result depends on how its first argument lies in memory."""
    return node.target in _LAYOUT_READERS


def is_layout_read(node: Node) -> bool:
    """Whether something depends on how this node, or a view of it, lies in memory."""

    def shows(view: Node, user: Node) -> bool:
        # A returned view with gaps has the strides of its base.
        is_returned = user.op == "output" and view is not node
        return reads_layout(user) or (is_returned and has_gaps(view))

    return any(shows(view, user) for view in aliases(node) for user in view.users)


def has_gaps(node: Node) -> bool:
    """Whether it is a tensor whose elements may not fill their memory exactly once."""
    fake = node.meta.get("val")
    return isinstance(fake, torch.Tensor) and not is_non_overlapping_and_dense_or_false(fake)


def has_true_strides(node: Node) -> bool:
    """Whether elements at one address of the fake tensor are sure to hold one value.

    They need not: `select_scatter` on an expanded tensor keeps its stride of 0 in the graph, but
    Inductor computes each element on its own.
    """
    maker = viewed(node)
    return maker.op != "call_function" or not has_gaps(maker)


def is_broadcast(node: Node, axis: int) -> bool:
    """Whether the tensor is known to be constant along the axis."""
    if statically_known_true(value(node).size(axis) == 1):
        return True
    return statically_known_true(value(node).stride(axis) == 0) and has_true_strides(node)


def context_of(node: Node) -> tuple[Any, Any]:
    """The stream and the memory pool that the user chose. Nodes that differ in them stay apart."""
    marks = node.meta.get("custom") or {}
    return marks.get("stream"), marks.get("mempool")


def in_backward(node: Node) -> bool:
    """For a node of the joint graph, which holds the forward and the backward."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def uniform_value(argument: Any) -> float | None:
    """The number that the argument is, or that fills it, if that is known."""
    if isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor):
        maker = viewed(argument)
        position = {aten.full.default: 1, aten.scalar_tensor.default: 0}.get(maker.target)
        argument = None if position is None else maker.args[position]
    return argument if isinstance(argument, int | float) else None


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    """At least 32 bits wide. Integer results wrap back to the same value."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def reached(starts: Iterable[Vertex], step: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """The starts, and every node to which steps lead from them."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        fresh = dict.fromkeys(node for node in step(pending.pop()) if node not in found)
        found |= fresh
        pending += fresh
    return list(found)


def ancestors(node: Node) -> set[Node]:
    return set(reached(node.all_input_nodes, lambda source: source.all_input_nodes))
