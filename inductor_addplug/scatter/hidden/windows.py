"""Weighted sums over a window that slides along one axis: the gather form of a banded scatter."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops

from ...inductor.buffers import reader, stored
from ...inductor.sizes import Expr

_LONGEST_UNROLLED = 17  # A longer window is summed in a loop.


@torch.library.custom_op("addplug::_window_sums", mutates_args=())
def window_sums(terms: Tensor, axis: int, table: Tensor) -> Tensor:
    """Along the axis, `result[i]` sums `terms[table[0, i] + k] * table[1 + k, i]` over `k`.

    A weight of NaN leaves its term out. The result has the type of the table. One table holds both
    the starts and the weights, because each would take a launch.
    """
    starts, weights = table[0].long(), table[1:]
    places = starts + torch.arange(len(weights), device=table.device).unsqueeze(1)
    taken = terms.movedim(axis, -1)[..., places.clamp(max=terms.size(axis) - 1)]
    return torch.where(weights.isnan(), 0, taken * weights).sum(-2).movedim(-1, axis).contiguous()


@window_sums.register_fake
def _(terms: Tensor, axis: int, table: Tensor) -> Tensor:
    return table.new_empty(*terms.shape[:axis], table.size(1), *terms.shape[axis + 1 :])


@lowering.register_lowering(torch.ops.addplug._window_sums.default, type_promotion_kind=None)
def _lower(terms: Any, axis: int, table: Any) -> ir.TensorBox:
    """Spelt in torch's operators, the products might be stored, for each place in the window."""
    read, extents, (height, count) = reader(terms), list(terms.get_size()), table.get_size()
    dtype, device, window = table.get_dtype(), table.get_device(), height - 1
    name = stored(lowering.clone(table)).get_name()

    def product(point: Sequence[Expr], within: Sequence[Expr]) -> Any:
        # Stock's loader would compute a table that reads no tensor anew at each use.
        start, weight = (
            ops.load(name, sympy.sympify(row * count + point[axis])) for row in (0, within[0] + 1)
        )
        nth, last = (ops.index_expr(at, torch.int32) for at in (within[0], extents[axis] - 1))
        place = ops.minimum(ops.add(ops.to_dtype(start, torch.int32), nth), last)
        at = ops.indirect_indexing(place, extents[axis], check=False, wrap_neg=False)
        term = ops.to_dtype(read(*point[:axis], at, *point[axis + 1 :]), dtype)
        return ops.where(ops.eq(weight, weight), ops.mul(term, weight), ops.constant(0, dtype))

    def unrolled(point: Sequence[Expr]) -> Any:
        products = (product(point, [sympy.Integer(nth)]) for nth in range(window))
        return functools.reduce(ops.add, products)

    ranges = [*extents[:axis], count, *extents[axis + 1 :]]
    if window.is_number and window <= _LONGEST_UNROLLED:
        sums = ir.Pointwise.create(device=device, dtype=dtype, inner_fn=unrolled, ranges=ranges)
    else:
        sums = ir.Reduction.create(device, dtype, dtype, product, ranges, [window], "sum")
    sums.realize()  # The next axis reads each sum several times.
    return sums
