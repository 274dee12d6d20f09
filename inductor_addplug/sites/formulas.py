"""Pointwise expressions round a site, read through views and a scatter's gathers of its own rows.

Every axis of a tensor gets a label, so that two spellings of one expression read the same.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..graph.nodes import (
    FLOAT_DTYPES,
    RESHAPES,
    accumulator_type,
    arguments,
    value,
)
from ..graph.shapes import is_one, same_sizes
from .gathers import read_gather
from .scatter import ScatterSite

aten, prims = torch.ops.aten, torch.ops.prims

ENTRY, ROW = "entry", "row"
# Round a scatter, a number counts the column axes. An axis of size one has no label.
Label = str | int | None

_SAME_NAME = (
    *("add", "sub", "mul", "neg", "reciprocal", "abs", "exp", "tanh", "sigmoid", "relu"),
    *("maximum", "minimum", "where", "isinf", "isnan", "eq", "ne", "ge", "gt", "le", "lt"),
)
# Each operator that a formula may hold, and its name in Inductor's pointwise language.
_OPERATORS = {getattr(aten, name): name for name in _SAME_NAME} | {
    aten.div: "truediv",
    aten.clamp_min: "maximum",
    aten.clamp_max: "minimum",
}
_DEEPEST = 12  # A formula is a tree, so a value that is used twice doubles it.


class Leaf(NamedTuple):
    node: Node
    labels: tuple[Label, ...]


class Apply(NamedTuple):
    op: str  # or "sum", over the last column axis
    operands: tuple[Any, ...]


Formula = Apply | Leaf | float


def leaves(formula: Formula) -> Iterator[Leaf]:
    if isinstance(formula, Leaf):
        yield formula
    elif isinstance(formula, Apply):
        for operand in formula.operands:
            yield from leaves(operand)


def holds_sum(formula: Formula) -> bool:
    return isinstance(formula, Apply) and (
        formula.op == "sum" or any(map(holds_sum, formula.operands))
    )


def column_axes(site: ScatterSite) -> list[int]:
    return [axis for axis in site.columns if not is_one(site.shape[axis])]


def result_of(site: ScatterSite) -> Leaf:
    labels: dict[int, Label] = {axis: number for number, axis in enumerate(column_axes(site))}
    labels[site.rows[0]] = ROW
    return Leaf(site.node, tuple(map(labels.get, range(len(site.shape)))))


def source_of(site: ScatterSite) -> Leaf | None:
    labels: dict[int, Label] = {site.follows[a]: n for n, a in enumerate(column_axes(site))}
    labels[site.entry_axes[0]] = ENTRY
    shape = site.iteration_shape
    return _broadcast(site.source, shape, [labels.get(axis) for axis in range(len(shape))])


class FormulaReader(NamedTuple):
    dtype: torch.dtype  # of all its arithmetic
    opens: Callable[[Node], bool]  # Any other node stays a leaf, for Inductor to compute.
    site: ScatterSite | None = None
    summed: int | None = None  # the label of its axis along which sums may be opened

    def read(self, leaf: Leaf, depth: int = 0) -> Formula:
        while inner := self._same_values(leaf):
            leaf = inner
        node = leaf.node
        if depth == _DEEPEST or not self.opens(node) or not self._has_our_type(node):
            return leaf
        if node.target is aten.sum.dim_IntList:
            op, operands = "sum", [self._terms(leaf)]
        else:
            op = _OPERATORS.get(getattr(node.target, "overloadpacket", None), "")
            operands = [self._operand(argument, leaf) for argument in node.args]
        is_scaled = op in ("add", "sub") and len(operands) > 2
        if not op or node.kwargs or is_scaled or None in operands:
            return leaf
        read = (one if isinstance(one, float) else self.read(one, depth + 1) for one in operands)
        return Apply(op, tuple(read))

    def _has_our_type(self, node: Node) -> bool:
        dtype = value(node).dtype
        if dtype == torch.bool:  # It must be a test of floats.
            return all(map(self._is_our_float, node.all_input_nodes))
        return dtype in FLOAT_DTYPES and accumulator_type(dtype) == self.dtype

    def _is_our_float(self, node: Node) -> bool:
        fake = value(node)
        return torch.is_tensor(fake) and fake.is_floating_point() and self._has_our_type(node)

    def _operand(self, argument: Any, user: Leaf) -> Any:
        if isinstance(argument, int | float):
            return float(argument)
        return _broadcast(argument, value(user.node).shape, user.labels)

    def _terms(self, total: Leaf) -> Any:
        given = arguments(total.node)
        terms = value(given["self"])
        is_one_axis = len(given["dim"] or ()) == 1
        if not self.site or self.summed is None or self.summed in total.labels or not is_one_axis:
            return None
        axis, labels = given["dim"][0] % terms.ndim, list(total.labels)
        labels[axis : axis + given["keepdim"]] = [self.summed]
        width = self.site.shape[column_axes(self.site)[self.summed]]
        is_alike = same_sizes([terms.size(axis)], [width])
        return Leaf(given["self"], tuple(labels)) if is_alike else None

    def _same_values(self, leaf: Leaf) -> Leaf | None:
        """The tensor whose elements this one only moves, or converts."""
        node, labels = leaf
        source = node.args[0] if node.op == "call_function" and node.args else None
        if not isinstance(source, Node) or not torch.is_tensor(fake := source.meta.get("val")):
            return None
        shape = value(node).shape
        if node.target is aten.expand.default:
            return _broadcast(source, shape, labels)
        if node.target is aten.permute.default:
            by_axis = {
                axis % fake.ndim: one for axis, one in zip(node.args[1], labels, strict=True)
            }
            return Leaf(source, tuple(by_axis[axis] for axis in range(fake.ndim)))
        if node.target in (*RESHAPES, aten.clone.default):
            ours, theirs = ([s for s in sizes if not is_one(s)] for sizes in (shape, fake.shape))
            kept = (one for one, size in zip(labels, shape, strict=True) if not is_one(size))
            if same_sizes(ours, theirs):
                return Leaf(source, tuple(None if is_one(s) else next(kept) for s in fake.shape))
        elif node.target is prims.convert_element_type.default:
            # Inductor too skips a rounding inside a kernel.
            is_skipped = self.opens(node) or value(node).dtype.itemsize > fake.dtype.itemsize
            if is_skipped and self._is_our_float(node) and self._is_our_float(source):
                return Leaf(source, labels)
        elif self.site and self.opens(node) and (gather := read_gather(node)):
            axis = gather.axis
            if labels[axis] == ENTRY and gather.finds_rows_of(self.site):
                return Leaf(source, (*labels[:axis], ROW, *labels[axis + 1 :]))
        return None


def _broadcast(node: Any, shape: Sequence[Any], labels: Sequence[Label]) -> Leaf | None:
    """The node as an operand of a tensor with this shape and these labels."""
    if not torch.is_tensor(fake := value(node)) or fake.ndim > len(shape):
        return None
    lined_up = list(zip(shape, labels, strict=True))[len(shape) - fake.ndim :]
    pairs = list(zip(fake.shape, lined_up, strict=True))
    if not all(is_one(own) or same_sizes([own], [size]) for own, (size, _) in pairs):
        return None
    return Leaf(node, tuple(None if is_one(own) else label for own, (_, label) in pairs))
