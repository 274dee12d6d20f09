"""Orderings in which the entries of a row keep their order."""

from typing import Any

import sympy
import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V, ops

from ...inductor.buffers import emit, pointwise, reader, stable_sort, stored
from ...inductor.launch import Launch, dense_layout
from ...inductor.sizes import Expr, ceil_div, fits_int32, guard_or_false
from ..operands import Operands
from ..plan import ScatterPlan
from .ordering import Ordering
from .plan import plan_radix
from .radix import radix_sort


def order_stably(operands: Operands, plan: ScatterPlan) -> Ordering:
    """Entries of a row keep their order. With `touched_rows_only`, no work grows with the rows."""
    rows, entries, device = operands.rows, operands.entries, operands.device
    touched_rows_only, radix = plan.touched_rows_only, plan_radix(operands.problem, operands.gpu)
    if plan.large and fits_int32([rows, entries]) and guard_or_false(sympy.Le(rows, radix.reach)):
        keys, order = radix_sort(operands, radix)
    else:
        keys, order = _sort_with_aten(operands)
    dtype = keys.get_dtype()
    lowest = _lowest_key(dtype)
    key = reader(keys)

    def key_of_row(row: Expr) -> Any:
        return ops.to_dtype(ops.index_expr(row + lowest, torch.int64), dtype)

    # With `touched_rows_only` a segment starts at each position; all but a row's first are empty.
    sought = keys if touched_rows_only else pointwise(key_of_row, [rows], dtype, device)
    end = reader(stored(lowering.searchsorted(keys, sought, right=True)))

    def first(segment: Expr) -> Any:
        is_later = ops.gt(ops.index_expr(segment, torch.int64), ops.constant(0, torch.int64))
        return ops.masked(is_later, lambda: end(segment - 1), 0)

    def row_at(position: Expr) -> Any:
        return ops.sub(ops.to_dtype(key(position), torch.int64), ops.constant(lowest, torch.int64))

    return Ordering(
        order,
        entries if touched_rows_only else rows,
        first,
        lambda segment: ops.sub(end(segment), first(segment)),
        row_at,
        touched_rows_only,
    )


def _sort_with_aten(operands: Operands) -> Any:
    """It sorts a few entries in one launch, and takes keys of any size."""
    entries, device, dtype = operands.entries, operands.device, _key_type(operands.rows)
    launch = Launch(
        "sort_keys",
        configs=lambda _: [{"TILE": 1024, "num_warps": 4}],
        grid=lambda config: ceil_div(entries, config["TILE"]),
        sizes={"entries": entries, "LOWEST_KEY": _lowest_key(dtype)},
        producers={"row_of": operands.row_producer()},
        arrays={"keys": dense_layout(device, dtype, [entries])},
    )
    return stable_sort(*emit(launch, device), stable=True)


def _lowest_key(dtype: torch.dtype) -> int:
    return int(torch.iinfo(dtype).min) if dtype.itemsize < 4 else 0


def _key_type(rows: Expr) -> torch.dtype:
    """A radix sort makes one pass for each byte of its keys."""
    for dtype in (torch.int8, torch.int16):
        if V.graph.sizevars.statically_known_leq(rows, 2 ** (8 * dtype.itemsize)):
            return dtype
    return torch.int32 if fits_int32([rows]) else torch.int64
