"""`fetch_add`: a scatter-add that returns what each entry found."""

import torch
from torch import Tensor

from .. import library
from ..graph.nodes import DTYPES
from ..graph.shapes import is_expanded
from ._checks import check_broadcasts, check_dtype, check_tensors
from ._eager import apart_from, run

_NUMBERS = tuple(dtype for dtype in DTYPES if dtype != torch.bool)


def fetch_add(target: Tensor, index: Tensor, value: Tensor | float) -> Tensor:
    """Adds `value` to the rows `index` of `target` in place, and returns what each entry found.

    The entries run as if one at a time: in any order, or under deterministic algorithms in the
    order of `index`. The result has shape `index.shape + target.shape[1:]`.
    """
    op = "fetch_add"
    tensors = {"target": target, "index": index}
    tensors |= {"value": value} if isinstance(value, Tensor) else {}
    check_tensors(op, **tensors)
    check_dtype(op, "target", target, _NUMBERS)
    check_dtype(op, "index", index, [torch.int64, torch.int32])
    if target.ndim == 0:
        raise ValueError(f"{op}: `target` must have at least one dimension, but has none")
    if is_expanded(target):
        raise RuntimeError(f"{op}: `target` must not be expanded, or its updates would be lost")
    if isinstance(value, Tensor):
        check_dtype(op, "value", value, [target.dtype])
        check_broadcasts(op, "value", value, (*index.shape, *target.shape[1:]))
    elif not isinstance(value, int | float if target.is_floating_point() else int):
        raise TypeError(
            f"{op}: `value` must be a tensor or number of {target.dtype}, not {value!r}"
        )
    if library.needs_grad(tensors):
        raise RuntimeError(f"{op} has no gradient: `target` and `value` must not require one")
    return run(_fetch_add, target, apart_from(target, index), apart_from(target, value))


def _fetch_add(target: Tensor, index: Tensor, value: Tensor | float) -> Tensor:
    shape = (*index.shape, *target.shape[1:])
    if index.numel() == 0:
        return target.new_empty(shape)
    values = value.expand(shape) if isinstance(value, Tensor) else target.new_full(shape, value)
    index, values = index.flatten(), values.reshape(index.numel(), *target.shape[1:])
    if target.is_floating_point():
        # Each step rounds, so a row's entries must really run in turn.
        found, last = library.replay(target, index, values)
        if len(target) == 1:  # Inductor stores to a lone element unmasked, from idle lanes too.
            target.copy_(found[-1:] + values[-1:])
        else:
            target.index_put_((index,), found[last] + values[last])
        return found.view(shape)

    ranks = library.rank(target, index)
    if isinstance(value, Tensor):
        earlier = _sum_of_earlier(ranks, index, values, target.shape[0])
    else:
        earlier = ranks.view(-1, *[1] * (target.ndim - 1)) * value
    found = target[index] + earlier.to(target.dtype)
    target.index_add_(0, index, values.clone())
    return found.view(shape)


def _sum_of_earlier(ranks: Tensor, index: Tensor, values: Tensor, rows: int) -> Tensor:
    """Integers wrap, so differences of one running sum over all rows are exact."""
    counts = ranks.new_zeros(rows).index_add(0, index, torch.ones_like(ranks))
    first = (counts.cumsum(0) - counts)[index]
    in_order = values.new_empty(values.shape).index_put((first + ranks,), values)
    before = in_order.cumsum(0, dtype=values.dtype) - in_order
    return before[first + ranks] - before[first]
