"""A segmented reduction: each row is summed in registers and stored once, with no atomics."""

from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from ...hardware.tiles import Config
from ...inductor.buffers import emit, stored
from ...inductor.launch import Decision, Launch, Pointer, Producer, dense_layout
from ...inductor.sizes import Expr, ceil_div, size_hint
from ..eviction import load_evictions, store_eviction
from ..heads import Heads
from ..operands import Load, Operands
from ..plan import Segments, TouchedRows
from ..sort.layout import FAN_IN, PIECE
from ..sort.ordering import Ordering
from ..tiling import segment_tiles

_UNROLL = 4
_TILES_A_PROGRAM = 2  # They share the start of a program, which takes as long as a few entries.


def sum_segments(
    operands: Operands,
    plan: Segments | TouchedRows,
    ordering: Ordering,
    table: ir.TensorBox | None = None,
) -> ir.TensorBox:
    """The scatter's result: a new tensor, or `table` updated in place."""
    reduction, width, device = operands.reduction, operands.width, operands.device
    heads = Heads.of(operands) if plan.large else Heads(1, width)
    by_entry, hubs = heads.split(operands.message), ordering.hubs

    def by_position(position: Expr, head: Expr, within: Expr) -> Any:
        return by_entry(ordering.entry(position), head, within)

    hoisted = None
    if plan.large and width != 1:
        hoisted = ordering.hoister.hoist(
            operands.message, operands.entries, heads, device, may_launch=plan.hoists_apart
        )
    gathers = hoisted is not None or (plan.large and operands.problem.gathers)
    message = operands.state_producers(
        operands.lifted(hoisted or by_position), [operands.entries, heads.count, heads.width]
    )
    itemsize = _narrowest_itemsize(message[0], operands)
    tiles = segment_tiles(size_hint(heads.width), itemsize, gathers, plan.tune)
    pieces = hubs.capacity if hubs else 0

    def grid(tile: Config) -> Expr:
        """Programs take turns on the tiles, since only the device knows how many hold pieces."""
        blocks = heads.tile_count(1, tile)
        enough = -(-2 * operands.gpu.resident_programs // max(size_hint(blocks), 1))
        for_pieces = sympy.Min(ceil_div(pieces, tile["ROWS"]), enough)
        return blocks * sympy.Max(
            ceil_div(ordering.segments, tile["ROWS"] * _TILES_A_PROGRAM), for_pieces, 1
        )

    def by_item(load: Load) -> Producer:
        return Producer(load, [ordering.segments + pieces], torch.int64)

    sizes = {"segments": ordering.segments, "width": width, **heads.sizes}
    producers: dict[str, Any] = {
        "first_of": by_item(ordering.first),
        "length_of": by_item(ordering.length),
        "row_of": by_item(ordering.row),
        "base": Producer(operands.base, [operands.rows, width], operands.dtype),
        "message": message,
    }
    updates = {} if table is None else {"table": Pointer(table, operands.offsets_in(table))}
    arrays = {}
    if hubs:
        sizes |= {"PIECE": PIECE, "FAN_IN": FAN_IN, "at_arrivals": hubs.counters.at_arrivals}
        producers |= {
            "piece_count": by_item(hubs.piece_count),
            "hub_count_of": by_item(hubs.hub_count),
            "nth_of": by_item(hubs.nth),
        }
        updates["workspace"] = Pointer(hubs.counters.tensor, starts_zeroed=True)
        for number, dtype in enumerate(reduction.monoid.dtypes):
            arrays[f"partials{number}"] = dense_layout(device, dtype, [pieces * width + 1])
    launch = Launch(
        "sorted_segments",
        configs=lambda _: tiles,
        grid=grid,
        sizes=sizes,
        options={
            "dtypes": reduction.monoid.dtypes,
            "has_heads": heads.count != 1,
            "has_hubs": hubs is not None,
            "in_place": table is not None,
            "gathers": gathers,
            "unroll": _UNROLL,
        },
        producers=producers,
        functions=reduction.functions,
        updates=updates,
        arrays=arrays,
        results=[operands.layout()] if table is None else [],
        space=operands.space() if table is None else None,
        aligned=[width],
        decisions=[Decision(operands.site.node, plan.reason)],
        load_eviction=load_evictions(operands),
        store_eviction=store_eviction(operands),
    )
    results = emit(launch, device)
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
