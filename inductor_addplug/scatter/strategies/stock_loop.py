"""Atomics in a loop of stock's, which tiles for mixed layouts and fuses with reductions.

The index is checked, and half precision is accumulated, as in our own template.
"""

from collections.abc import Sequence

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from ... import report
from ...inductor.sizes import Expr, ravel
from ..operands import Operands
from ..plan_types import Atomics
from .accumulators import Accumulators


def add_in_stock_loop(
    operands: Operands, plan: Atomics, table: ir.TensorBox | None = None
) -> ir.TensorBox:
    """A new tensor, or `table` updated in place."""
    site = operands.site
    report.record(site.node, None, plan.reason)
    accumulators = None if plan.direct else Accumulators(operands, plan)
    if accumulators:
        table = accumulators.pointer.tensor
    elif table is None:
        table = operands.stored_base()

    def address(point: Sequence[Expr]) -> list[Expr]:
        given = operands.row_at({axis: point[axis] for axis in site.entry_axes})
        ops.indirect_indexing(given, operands.rows, wrap_neg=False)  # This only checks.
        safe = ops.maximum(given, ops.constant(0, torch.int64))
        row = ops.indirect_indexing(safe, operands.rows, check=False, wrap_neg=False)
        columns = {axis: point[site.follows[axis]] for axis in site.columns}
        if accumulators:
            column = ravel([*columns.values()], operands.column_extents)
            return [row * accumulators.columns + column]
        places = operands.output_point(row, 0)
        return [columns.get(axis, place) for axis, place in enumerate(places)]

    loop = ir.Scatter(
        device=operands.device,
        dtype=operands.reduction.value_type,
        inner_fn=operands.message_at_point,
        ranges=operands.iteration_shape,
        output_indexer=address,
        scatter_mode="atomic_add",
    )
    update = ir.ComputedBuffer(name=None, layout=ir.MutationLayoutSHOULDREMOVE(table), data=loop)
    update.name = V.graph.register_buffer(update)
    V.graph.register_operation(update)
    return accumulators.result() if accumulators else table
