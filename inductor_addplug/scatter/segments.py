"""Sorted segments: each row is summed in registers and stored once, with no atomics."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.utils import upcast_compute_type
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from ..inductor.buffers import emit, reader, stored
from ..inductor.launch import Decision, Function, Launch, Pointer, Producer, dense_layout
from ..inductor.sizes import Expr, ceil_div
from ..tiles import Config
from .hoisting import Hoister
from .operands import Operands
from .ordering import Ordering
from .plan import ScatterPlan, segment_tiles, span_fans
from .reduction import Reduction

Load = Callable[..., Any]


def sum_segments(
    operands: Operands, plan: ScatterPlan, hoister: Hoister, table: ir.TensorBox | None = None
) -> ir.TensorBox:
    """The scatter's result: a new tensor, or `table` updated in place."""
    ordering, reduction = hoister.ordering, operands.reduction
    problem, width = operands.site.problem, operands.width

    def unsorted_message(position: Expr, column: Expr) -> Any:
        return operands.message(ordering.entry(position), column)

    hoisted = hoister.sorted_message(operands) if plan.large and width != 1 else None
    levels = [Producer(hoisted or unsorted_message, [operands.entries, width], reduction.dtype)]
    itemsize = _narrowest_itemsize(levels[0], operands)
    tiles = segment_tiles(problem.width, itemsize, hoisted is not None, plan.tune)
    fans = span_fans(problem.entries)
    spans = operands.entries
    for level, fan in enumerate(fans):
        in_one_row = _in_one_row(operands, ordering, math.prod(fans[: level + 1]))
        spans = FloorDiv(spans, fan)
        total = sum_spans(levels[-1], spans, fan, in_one_row, reduction, tiles[0], operands.device)
        levels.append(Producer(total, [spans + 1, width], reduction.dtype))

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
    finish_types = [reduction.dtype, torch.int64, upcast_compute_type(operands.dtype)]
    launch = Launch(
        "sorted_segments",
        configs=lambda _: tiles,
        programs=lambda tile: _programs(ordering.segments, width, tile),
        sizes={"segments": ordering.segments, "width": width},
        options={"fans": fans, "in_place": table is not None, "gathers": hoisted is not None,
            # Deeper unrolling speeds up the longest rows, if it costs no registers.
            "top_unroll": 8 if itemsize == 4 else 4,
        },
        producers=producers,
        functions=reduction.functions | {"finish": Function(reduction.finish, finish_types)},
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


def sum_spans(
    items: Producer,
    spans: Expr,
    fan: int,
    is_wanted: Load,
    reduction: Reduction,
    tile: Config,
    device: torch.device,
) -> Load:
    """Totals of `fan` neighbouring items each, by span and column. Unwanted ones stay unset."""
    width = items.extents[1]
    room = spans + 1  # Inductor mishandles an extent that may be zero
    launch = Launch(
        "span_totals",
        configs=lambda _: [tile],
        programs=lambda tile: _programs(spans, width, tile),
        sizes={"spans": spans, "width": width, "FAN": fan},
        producers={"item": items, "is_wanted": Producer(is_wanted, [room], torch.bool)},
        functions=reduction.functions,
        arrays={"totals": dense_layout(device, reduction.dtype, [room * width])},
        aligned=[width],
    )
    total = reader(*emit(launch, device))
    return lambda span, column: total(span * width + column)


def _in_one_row(operands: Operands, ordering: Ordering, length: int) -> Load:
    def load(span: Expr) -> Any:
        ends = (ordering.entry(span * length + offset) for offset in (0, length - 1))
        return ops.eq(*map(operands.row, ends))

    return load


def _programs(rows: Expr, width: Expr, tile: Config) -> Expr:
    return ceil_div(rows, tile["ROWS"]) * ceil_div(width, tile["COLUMNS"])


def _narrowest_itemsize(message: Producer, operands: Operands) -> int:
    """Of the floats read: embedding backward sums float32, but fetches half precision."""
    dtypes = [V.graph.get_dtype(name) for name in message.reads]
    return min(dtype.itemsize for dtype in [operands.dtype, *filter(_is_float, dtypes)])


def _is_float(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point)
