"""Atomics: entries add themselves to their rows, in the result or in wider accumulators."""

import functools
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from ...hardware.targets import WARP
from ...hardware.tiles import Config
from ...inductor.buffers import by_row, emit, filled, stored
from ...inductor.launch import Decision, Function, Launch, Pointer, Producer
from ...inductor.sizes import Expr, ceil_div, size_hint
from ..eviction import load_evictions
from ..heads import Heads
from ..operands import Operands
from ..plan import PADDED_WIDTH, ScatterPlan
from ..tiling import atomic_tiles, private_tile
from .partial_sums import PartialSums

_INLINE_REPLICAS = 8  # the most that the finishing kernel reads for one element


def add_directly(operands: Operands, plan: ScatterPlan, table: ir.TensorBox) -> ir.TensorBox:
    offset = operands.offsets_in(table)
    pointer = Pointer(table, lambda replica, row, column: offset(row, column))
    _emit_atomics(operands, plan, pointer, operands.message, operands.width)
    return table


def add_through_accumulators(operands: Operands, plan: ScatterPlan) -> ir.TensorBox:
    """Accumulators lie as `[replica, row, column]`; one more column counts entries if need be."""
    reduction, rows, width = operands.reduction, operands.rows, operands.width
    columns = width + int(reduction.needs_count)
    is_padded = reduction.needs_count or width == PADDED_WIDTH
    if is_padded and columns.is_number and columns > 2:  # four to a request
        columns = 4 * ceil_div(columns, 4)

    def message(entry: Expr, column: Expr) -> Any:
        if columns == width:
            return operands.message(entry, column)
        is_real = ops.lt(ops.index_expr(column, torch.int32), ops.index_expr(width, torch.int32))
        return ops.masked(is_real, lambda: operands.message(entry, column), 1)

    cells, replicas = rows * columns, plan.replicas
    accumulators = filled(reduction.identity, replicas * cells, reduction.dtype, operands.device)
    pointer = Pointer(
        accumulators, lambda copy, row, column: (copy * rows + row) * columns + column
    )
    _emit_atomics(operands, plan, pointer, message, columns)

    read, whole = by_row(accumulators, cells), Heads(1, cells)
    while replicas > _INLINE_REPLICAS:
        fan_in, tile = min(replicas, 64), {"ROWS": 1, "COLUMNS": WARP, "num_warps": 1}
        replicas //= fan_in
        partials = PartialSums.among(replicas)
        read = partials.totals(whole.split(read), whole, fan_in, operands, tile, plan.sm_count)

    def total(row: Expr, column: Expr) -> Any:
        parts = [read(replica, row * columns + column) for replica in range(replicas)]
        return functools.reduce(reduction.merge, parts)

    def result(row: Expr, column: Expr) -> Any:
        count = total(row, width) if reduction.needs_count else None
        return reduction.finish(total(row, column), count, operands.base(row, column))

    return stored(operands.lazy_output(result), operands.layout())


def _emit_atomics(
    operands: Operands, plan: ScatterPlan, pointer: Pointer, message: Any, width: Expr
) -> None:
    problem, reduction, entries = operands.site.problem, operands.reduction, operands.entries

    def merge_run(began: Any, total: Any, begins: Any, value: Any) -> tuple[Any, Any]:
        return ops.logical_or(began, begins), ops.where(
            begins, value, reduction.merge(total, value)
        )

    def grid(tile: Config) -> Expr:
        if plan.strategy == "private":
            return ceil_div(plan.replicas, tile["ENTRIES"])
        return ceil_div(entries, tile["ENTRIES"]) * ceil_div(width, tile["COLUMNS"])

    if plan.strategy == "private":
        template, tiles = "private_replicas", [private_tile(size_hint(width))]
    else:
        template = "atomic_rows"
        tiles = atomic_tiles(problem, size_hint(width), plan.large, plan.tune)
    launch = Launch(
        template,
        configs=lambda _: tiles,
        grid=grid,
        sizes={"entries": entries, "width": width, "REPLICAS": plan.replicas},
        options={
            "atomic": "tl.atomic_max" if reduction.is_extreme else "tl.atomic_add",
            "has_vector_atomic": reduction.dtype == torch.float32,
            "merges_runs": plan.large,
        },
        producers={
            "row_of": operands.row_producer(),
            "message": Producer(message, [entries, width], reduction.dtype),
        },
        functions={"merge_run": Function(merge_run, [torch.bool, reduction.dtype] * 2)},
        updates={"accumulator": pointer},
        aligned=[width],
        decisions=[Decision(operands.site.node, plan.reason)],
        load_eviction=load_evictions(operands),
    )
    emit(launch, operands.device)
