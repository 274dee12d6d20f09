"""`segment_reduce` by offsets: sorted segments, whose ranges are given.

A long segment is not cut into pieces, because ATen does not share one out either.
"""

import functools
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv

from ...graph.nodes import arguments, value
from ...hardware.targets import Gpu
from ...inductor.buffers import reader
from ...inductor.retarget import Lowered, retarget
from ...inductor.sizes import Expr, unravel
from ...settings import Settings
from ...sites.scatter import ScatterSite
from ..operands import Operands, Tensors
from ..plan import plan_ranges
from ..plan_types import Segments
from ..problem import problem_of
from ..sort.ordering import Ordering
from .segmented import sum_segments


def claim_ranges(node: Node, gpu: Gpu, settings: Settings) -> None:
    """The call must have `offsets` and `initial`, and reduce by sum, amax or amin."""
    given = arguments(node)
    shape, axis = tuple(value(given["data"]).shape), given["axis"]
    site = ScatterSite(
        node,
        value(node),
        iteration_shape=shape,
        indices=(),
        follows={other: other for other in range(len(shape)) if other != axis},
        column_axes=frozenset(range(axis + 1, len(shape))),
        combiner=given["reduce"],
    )
    plan = plan_ranges(problem_of(site), gpu, settings)
    retarget(node, functools.partial(_lower, site, given, gpu, plan))


def _lower(
    site: ScatterSite, given: dict[str, Any], gpu: Gpu, plan: Segments, lowered: Lowered
) -> ir.TensorBox:
    base = lowering.full([], given["initial"], dtype=site.output.dtype, device=site.output.device)
    operands = Operands(site, Tensors(base, [], lowered(given["data"])), gpu)
    read, axis = reader(lowered(given["offsets"])), given["axis"]
    extents, steps = operands.shape[: axis + 1], operands.iteration_shape[axis]

    def offset(row: Expr, later: int) -> Any:
        *batch, segment = unravel(row, extents)
        return ops.to_dtype(read(*batch, segment + later), torch.int64)

    def first(row: Expr) -> Any:
        before = FloorDiv(row, extents[-1]) * steps if axis else 0
        return ops.add(offset(row, 0), ops.index_expr(before, torch.int64))

    def length(row: Expr) -> Any:
        begin, end, zero = offset(row, 0), offset(row, 1), ops.constant(0, torch.int64)
        is_inside = ops.logical_and(
            ops.ge(begin, zero), ops.le(end, ops.index_expr(steps, torch.int64))
        )
        is_valid = ops.logical_or(
            ops.eq(begin, end), ops.logical_and(ops.lt(begin, end), is_inside)
        )
        # A tile may reach past the last row, where computed offsets are anything.
        is_past = ops.ge(*(ops.index_expr(at, torch.int64) for at in (row, operands.rows)))
        ops.device_assert_async(
            ops.logical_or(is_valid, is_past),
            "segment_reduce: a segment has a negative length, or lies outside the data",
        )
        return ops.where(is_valid, ops.sub(end, begin), zero)

    return sum_segments([operands], plan, Ordering.of_ranges(operands.rows, first, length))[0]
