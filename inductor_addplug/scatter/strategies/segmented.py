"""A segmented reduction: each row is summed in registers and stored once, with no atomics."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from ...inductor.buffers import emit, stored
from ...inductor.launch import Decision, Launch, Pointer, Producer
from ...inductor.sizes import Expr, size_hint
from ..eviction import load_evictions, store_eviction
from ..heads import Heads
from ..hoisting import Hoister
from ..operands import Load, Operands
from ..plan import ScatterPlan
from ..sort.ordering import Ordering
from ..tiling import segment_tiles, upper_level_tile
from .partial_sums import PartialSums


class Sorted:
    """An ordering, and what the scatters that share it have derived from it."""

    def __init__(self, ordering: Ordering) -> None:
        self.ordering, self.hoister = ordering, Hoister(ordering.entry)
        self._listed: dict[int, PartialSums] = {}

    def partials_inside_rows(self, operands: Operands, length: int) -> PartialSums:
        row_at = self.ordering.row_at or (lambda at: operands.row(self.ordering.entry(at)))

        def partial_in(partial: Expr) -> Any:
            ends = (row_at(partial * length + offset) for offset in (0, length - 1))
            number, none = ops.index_expr(partial, torch.int64), ops.constant(-1, torch.int64)
            return ops.where(ops.eq(*ends), number, none)

        partials = PartialSums.among(FloorDiv(operands.entries, length), partial_in)
        if operands.problem.entries // length < operands.gpu.costs.listed_partial_sums:
            return partials
        if length not in self._listed:
            self._listed[length] = partials.listed(operands.device)
        return self._listed[length]


def sum_segments(
    operands: Operands, plan: ScatterPlan, shared: Sorted, table: ir.TensorBox | None = None
) -> ir.TensorBox:
    """The scatter's result: a new tensor, or `table` updated in place."""
    ordering, reduction = shared.ordering, operands.reduction
    width = operands.width
    heads = Heads.of(operands) if plan.large else Heads(1, width)
    message = heads.split(operands.message)

    def unsorted_message(position: Expr, head: Expr, within: Expr) -> Any:
        return message(ordering.entry(position), head, within)

    def level(item: Sequence[Load], count: Expr) -> list[Producer]:
        return operands.state_producers(item, [count, heads.count, heads.width])

    hoisted = None
    if plan.large and width != 1:
        hoisted = shared.hoister.hoist(operands.message, operands.entries, heads, operands.device)
    item = operands.lifted(hoisted or unsorted_message)
    levels = [level(item, operands.entries)]
    itemsize, head_width = _narrowest_itemsize(levels[0][0], operands), size_hint(heads.width)
    tiles = segment_tiles(head_width, itemsize, hoisted is not None, plan.tune)
    for number, fan_in in enumerate(plan.fan_ins):
        partials = shared.partials_inside_rows(operands, math.prod(plan.fan_ins[: number + 1]))
        tile = upper_level_tile(head_width) if number else tiles[0]
        item = list(map(heads.split, partials.totals(item, heads, fan_in, operands, tile)))
        levels.append(level(item, partials.room))

    def by_segment(load: Load) -> Producer:
        return Producer(load, [ordering.segments], torch.int64)

    producers: dict[str, Any] = {
        "first_of": by_segment(ordering.first),
        "count_of": by_segment(ordering.count),
        "base": Producer(operands.base, [operands.rows, width], operands.dtype),
        "levels": levels,
    }
    destination: dict[str, Any]
    if ordering.touched_rows_only and ordering.row_at:
        producers["row_of"] = by_segment(ordering.row_at)
        destination = {"updates": {"table": Pointer(table, operands.offsets_in(table))}}
    else:
        destination = {"results": [operands.layout()], "space": operands.space()}
    launch = Launch(
        "sorted_segments",
        configs=lambda _: tiles,
        grid=lambda tile: heads.tile_count(ordering.segments, tile),
        sizes={"segments": ordering.segments, **heads.sizes},
        options={
            "dtypes": reduction.monoid.dtypes,
            "fan_ins": plan.fan_ins,
            "has_heads": heads.count != 1,
            "in_place": table is not None,
            "gathers": hoisted is not None,
            # Deeper unrolling speeds up the longest rows, if it costs no registers.
            "top_unroll": 8 if itemsize == 4 else 4,
        },
        producers=producers,
        functions=reduction.functions,
        aligned=[width],
        decisions=[Decision(operands.site.node, plan.reason)],
        load_eviction=load_evictions(operands),
        store_eviction=store_eviction(operands),
        **destination,
    )
    results = emit(launch, operands.device)
    return results[0] if table is None else table


def count_segments(operands: Operands, ordering: Ordering) -> ir.TensorBox:
    """A sum of equal values needs only the length of each segment."""
    reduction = operands.reduction

    def load(row: Expr, column: Expr) -> Any:
        count = ordering.count(row)
        total = ops.mul(ops.to_dtype(count, reduction.value_type), operands.message(0, column))
        return reduction.finish([total], count, operands.base(row, column))

    return stored(operands.lazy_output(load), operands.layout())


def _narrowest_itemsize(message: Producer, operands: Operands) -> int:
    """Among the floats read. The backward of an embedding sums float32, but loads halves."""
    dtypes = [V.graph.get_dtype(name) for name in message.reads]
    return min(dtype.itemsize for dtype in [operands.dtype, *filter(_is_float, dtypes)])


def _is_float(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point)
