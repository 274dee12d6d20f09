"""Sorted segments: each row is summed in registers and stored once, with no atomics."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from ..inductor.buffers import emit, stored
from ..inductor.launch import Decision, Launch, Pointer, Producer
from ..inductor.sizes import Expr
from .hoisting import Hoister
from .operands import Operands
from .ordering import Ordering
from .plan import ScatterPlan, lists_spans, segment_tiles, span_fans
from .spans import Spans, tile_count

Load = Callable[..., Any]


class Sorted:
    """An ordering, and what the scatters that share it have derived from it."""

    def __init__(self, ordering: Ordering) -> None:
        self.ordering, self.hoister = ordering, Hoister(ordering)
        self._spans: dict[int, Spans] = {}

    def spans_inside_rows(self, operands: Operands, length: int) -> Spans:
        def span_in(span: Expr) -> Any:
            ends = (self.ordering.entry(span * length + offset) for offset in (0, length - 1))
            number, none = ops.index_expr(span, torch.int64), ops.constant(-1, torch.int64)
            return ops.where(ops.eq(*map(operands.row, ends)), number, none)

        spans = Spans.among(FloorDiv(operands.entries, length), span_in)
        if not lists_spans(operands.site.problem.entries // length):
            return spans
        if length not in self._spans:
            self._spans[length] = spans.listed(operands.device)
        return self._spans[length]


def sum_segments(
    operands: Operands, plan: ScatterPlan, shared: Sorted, table: ir.TensorBox | None = None
) -> ir.TensorBox:
    """The scatter's result: a new tensor, or `table` updated in place."""
    ordering, reduction = shared.ordering, operands.reduction
    problem, width = operands.site.problem, operands.width

    def unsorted_message(position: Expr, column: Expr) -> Any:
        return operands.message(ordering.entry(position), column)

    hoisted = shared.hoister.sorted_message(operands) if plan.large and width != 1 else None
    levels = [Producer(hoisted or unsorted_message, [operands.entries, width], reduction.dtype)]
    itemsize = _narrowest_itemsize(levels[0], operands)
    tiles = segment_tiles(problem.width, itemsize, hoisted is not None, plan.tune)
    fans = span_fans(problem)
    for level, fan in enumerate(fans):
        spans = shared.spans_inside_rows(operands, math.prod(fans[: level + 1]))
        tile = (
            tiles[0]
            if level == 0
            else segment_tiles(min(problem.width, 32), 4, True, tune=False)[0]
        )
        levels.append(spans.totals(levels[-1], fan, reduction, tile, plan.cores, operands.device))

    def by_segment(load: Load) -> Producer:
        return Producer(load, [ordering.segments], torch.int64)

    producers: dict[str, Any] = {
        "first_of": by_segment(ordering.first),
        "count_of": by_segment(ordering.count),
        "base": Producer(operands.base, [operands.rows, width], operands.dtype),
        "levels": levels,
    }
    destination: dict[str, Any]
    if ordering.row is None:
        destination = {"results": [operands.layout()], "space": operands.space()}
    else:
        producers["row_of"] = by_segment(ordering.row)
        destination = {"updates": {"table": Pointer(table, operands.offsets_in(table))}}
    launch = Launch(
        "sorted_segments",
        configs=lambda _: tiles,
        programs=lambda tile: tile_count(ordering.segments, width, tile),
        sizes={"segments": ordering.segments, "width": width},
        options={
            "fans": fans,
            "in_place": table is not None,
            "gathers": hoisted is not None,
            # Deeper unrolling speeds up the longest rows, if it costs no registers.
            "top_unroll": 8 if itemsize == 4 else 4,
        },
        producers=producers,
        functions=reduction.functions,
        aligned=[width],
        decisions=[Decision(operands.site.node, plan.reason)],
        **destination,
    )
    results = emit(launch, operands.device)
    return results[0] if table is None else table


def count_segments(operands: Operands, ordering: Ordering) -> ir.TensorBox:
    """A sum of equal values needs only the length of each segment."""
    reduction = operands.reduction

    def load(row: Expr, column: Expr) -> Any:
        count = ordering.count(row)
        total = ops.mul(ops.to_dtype(count, reduction.dtype), operands.message(0, column))
        return reduction.finish(total, count, operands.base(row, column))

    return stored(operands.lazy_output(load), operands.layout())


def _narrowest_itemsize(message: Producer, operands: Operands) -> int:
    """Of the floats read: embedding backward sums float32, but fetches half precision."""
    dtypes = [V.graph.get_dtype(name) for name in message.reads]
    return min(dtype.itemsize for dtype in [operands.dtype, *filter(_is_float, dtypes)])


def _is_float(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point)
