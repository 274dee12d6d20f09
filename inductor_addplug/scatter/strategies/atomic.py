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
from ...monoids import State
from ..eviction import load_evictions
from ..heads import Heads
from ..operands import Load, Operands
from ..plan import ATOMIC_VECTOR, ScatterPlan, pads_rows
from ..tiling import atomic_tiles, private_tile
from .partial_sums import PartialSums

_INLINE_REPLICAS = 8  # The finishing kernel reads at most so many for one element.
_REPLICA_FAN_IN = 64


def add_directly(operands: Operands, plan: ScatterPlan, table: ir.TensorBox) -> ir.TensorBox:
    offset = operands.offsets_in(table)
    pointer = Pointer(table, lambda replica, row, column: offset(row, column))
    _emit_atomics(operands, plan, pointer, operands.message, operands.width)
    return table


def add_through_accumulators(operands: Operands, plan: ScatterPlan) -> ir.TensorBox:
    """Accumulators lie as `[replica, row, column]`; one more column counts entries if need be."""
    reduction, rows, width = operands.reduction, operands.rows, operands.width
    columns = width + int(reduction.needs_count)
    is_padded = reduction.needs_count or pads_rows(operands.problem, operands.gpu)
    if is_padded and operands.gpu.has_vector_atomics and columns.is_number and columns > 2:
        columns = ATOMIC_VECTOR * ceil_div(columns, ATOMIC_VECTOR)
    (lifted,) = operands.lifted(operands.message)  # An atomic combines a single value.
    (dtype,), (identity,) = reduction.monoid.dtypes, reduction.monoid.identity

    def message(entry: Expr, column: Expr) -> Any:
        if columns == width:
            return lifted(entry, column)
        is_real = ops.lt(ops.index_expr(column, torch.int32), ops.index_expr(width, torch.int32))
        return ops.masked(is_real, lambda: lifted(entry, column), 1)

    cells, replicas = rows * columns, plan.replicas
    accumulators = filled(identity, replicas * cells, dtype, operands.device)
    pointer = Pointer(
        accumulators, lambda copy, row, column: (copy * rows + row) * columns + column
    )
    _emit_atomics(operands, plan, pointer, message, columns)

    read, whole = by_row(accumulators, cells), Heads(1, cells)
    while replicas > _INLINE_REPLICAS:
        fan_in, tile = min(replicas, _REPLICA_FAN_IN), {"ROWS": 1, "COLUMNS": WARP, "num_warps": 1}
        replicas //= fan_in
        partials = PartialSums.among(replicas)
        (read,) = partials.totals([whole.split(read)], whole, fan_in, operands, tile)

    def total(row: Expr, column: Expr) -> State:
        states: list[State] = [[read(copy, row * columns + column)] for copy in range(replicas)]
        return functools.reduce(reduction.combine, states)

    def result(row: Expr, column: Expr) -> Any:
        count = total(row, width)[0] if reduction.needs_count else None
        return reduction.finish(total(row, column), count, operands.base(row, column))

    return stored(operands.lazy_output(result), operands.layout())


def _emit_atomics(
    operands: Operands, plan: ScatterPlan, pointer: Pointer, message: Load, width: Expr
) -> None:
    problem, reduction, entries = operands.problem, operands.reduction, operands.entries
    (dtype,) = reduction.monoid.dtypes

    def combine_run(began: Any, total: Any, begins: Any, value: Any) -> tuple[Any, Any]:
        """Unlike that of `monoids.segmented`, its flag is a predicate and not a word."""
        (both,) = reduction.combine([total], [value])
        return ops.logical_or(began, begins), ops.where(begins, value, both)

    def grid(tile: Config) -> Expr:
        if plan.strategy == "private":
            return ceil_div(plan.replicas, tile["ENTRIES"])
        return ceil_div(entries, tile["ENTRIES"]) * ceil_div(width, tile["COLUMNS"])

    if plan.strategy == "private":
        template, tiles = "private_replicas", [private_tile(size_hint(width))]
    else:
        template = "atomic_rows"
        tiles = atomic_tiles(problem, operands.gpu, size_hint(width), plan.large, plan.tune)
    launch = Launch(
        template,
        configs=lambda _: tiles,
        grid=grid,
        sizes={"entries": entries, "width": width, "REPLICAS": plan.replicas},
        options={
            "atomic": reduction.reducer.atomic,
            "has_vector_atomic": dtype == torch.float32 and operands.gpu.has_vector_atomics,
            "merges_runs": plan.large,
        },
        producers={
            "row_of": operands.row_producer(),
            "message": Producer(message, [entries, width], dtype),
        },
        functions={"combine_run": Function(combine_run, [torch.bool, dtype] * 2)},
        updates={"accumulator": pointer},
        aligned=[width],
        decisions=[Decision(operands.site.node, plan.reason)],
        load_eviction=load_evictions(operands),
    )
    emit(launch, operands.device)
