"""Indices that the graph shows to be sorted."""

import operator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph.nodes import RESHAPES, arguments, is_broadcast, value
from ..graph.shapes import is_one

aten, prims = torch.ops.aten, torch.ops.prims

_SAME_ORDER = (*RESHAPES, aten.slice.Tensor, aten.clone.default)
_SHIFTS = aten.add.Tensor, aten.sub.Tensor
_SMALL_SHIFT = 2**32  # It cannot carry a count of flags past the end of 64 bits.


def is_sorted(index: Node, may_be_negative: bool) -> bool:
    """Whether the index varies along one axis at most, and never falls along it.

    Where a negative index counts from the end, it would break the order.
    """
    if sum(not is_broadcast(index, axis) for axis in range(value(index).ndim)) > 1:
        return False
    while index.target is aten.expand.default:
        index = index.args[0]
    return _ascends(index, may_be_negative)


def _ascends(node: Node, may_be_negative: bool) -> bool:
    if not _is_integer_vector(node):
        return False
    if node.target in _SAME_ORDER:
        return _ascends(node.args[0], may_be_negative)
    if node.target is prims.convert_element_type.default:
        return value(node).dtype == torch.int64 and _ascends(node.args[0], may_be_negative)
    if node.target is aten.clamp_max.default:  # Inductor ends `repeat_interleave` with it.
        is_safe = may_be_negative or _is_natural(node.args[1])
        return is_safe and _ascends(node.args[0], may_be_negative)
    if node.target is aten.clamp_min.default:
        return _ascends(node.args[0], may_be_negative)
    if node.target is aten.div.Tensor_mode:
        divisor = node.args[1]
        return isinstance(divisor, int) and divisor > 0 and _ascends(node.args[0], may_be_negative)
    if node.target is aten.searchsorted.Tensor:
        # A larger value never takes a binary search further to the left, whatever it searches.
        given = arguments(node)
        return value(given["sorted_sequence"]).ndim == 1 and _ascends(given["self"], True)
    if node.target is prims.iota.default:
        steps = node.kwargs["start"], node.kwargs["step"]
        return value(node).dtype == torch.int64 and all(map(_is_natural, steps))
    if node.target in _SHIFTS:
        shift = node.args[1]
        is_small = isinstance(shift, int) and abs(shift) < _SMALL_SHIFT and not node.kwargs
        return may_be_negative and is_small and _counts_flags(node.args[0])
    if node.target is operator.getitem:
        sort, is_values = node.args[0], node.args[1] == 0
        is_sort = sort.target in (aten.sort.default, aten.sort.stable) and value(node).ndim == 1
        return may_be_negative and is_sort and is_values and not arguments(sort)["descending"]
    return node.target is aten.repeat_interleave.Tensor or _counts_flags(node)


def _counts_flags(node: Node) -> bool:
    """Whether it is the cumulative sum of a vector of bools."""
    if getattr(node, "target", None) is not aten.cumsum.default or value(node).ndim != 1:
        return False
    flags = node.args[0]
    while flags.target is prims.convert_element_type.default and value(flags).dtype != torch.bool:
        flags = flags.args[0]
    return bool(value(flags).dtype == torch.bool and value(node).dtype == torch.int64)


def _is_integer_vector(node: Node) -> bool:
    fake = node.meta.get("val")
    if not isinstance(fake, torch.Tensor) or fake.is_floating_point() or fake.is_complex():
        return False
    return sum(not is_one(size) for size in fake.shape) <= 1


def _is_natural(number: object) -> bool:
    return statically_known_true(value(number) >= 0)
