"""A segmented reduction: each row is summed in registers and stored once, with no atomics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import upcast_compute_type
from torch._inductor.virtualized import V, ops

from ... import monoids
from ...hardware.targets import VECTOR_BYTES
from ...hardware.tiles import Config
from ...inductor.arithmetic import monoid_functions
from ...inductor.buffers import LaunchBuffer, cellwise, emit, stored
from ...inductor.gates import OPEN, SHUT
from ...inductor.launch import Decision, Function, Launch, Pointer, Producer, dense_layout, first_of
from ...inductor.sizes import Expr, ceil_div, product, size_hint
from ...monoids import Monoid, State
from ..detours import detour_gate
from ..eviction import load_evictions, store_eviction
from ..heads import Heads
from ..operands import Load, Operands, Target
from ..plan_types import Count, Segments, TouchedRows
from ..sort.layout import FAN_IN, PIECE
from ..sort.ordering import Ordering
from ..tiling import segment_tiles
from .atomic import accumulate

_UNROLL = 4
_TILES_A_PROGRAM = 2  # They share the start of a program, which takes as long as a few entries.


@dataclass(frozen=True)
class Pass:
    """What one walk over an ordering computes. Loads take a head and a column within it last.

    A *narrow* value has one number for each head, and any other has one for each column.
    """

    targets: Sequence[Target]  # one for each result
    are_narrow: Sequence[bool]
    heads: Heads
    monoid: Monoid
    narrow_state: Sequence[bool]
    message: Load  # an entry's state
    of_row: Load  # what else the results of a row need
    row_types: Sequence[torch.dtype]
    finish: Callable[[State, Any, Sequence[Any]], Sequence[Any]]  # of a total, a count and those
    hoists_by_head: bool = True
    sums_over_heads: bool = False  # The message needs all columns of its head in one tile.


def sum_segments(
    sums: Sequence[Operands],
    plan: Segments | TouchedRows,
    ordering: Ordering,
    table: ir.TensorBox | None = None,
) -> list[ir.TensorBox]:
    """The results of scatters of one shape: new tensors, or `table` updated in place."""
    heads = Heads.of(sums[0]) if plan.large else Heads(1, sums[0].width)

    def message(entry: Expr, column: Expr) -> State:
        return [part for one in sums for part in one.reduction.lift(one.message(entry, column))]

    def finish(total: State, count: Any, bases: Sequence[Any]) -> list[Any]:
        parts = iter(total)
        return [
            one.reduction.finish([next(parts) for _ in one.reduction.monoid.dtypes], count, base)
            for one, base in zip(sums, bases, strict=True)
        ]

    monoid = monoids.side_by_side([one.reduction.monoid for one in sums])
    work = Pass(
        targets=sums,
        are_narrow=[False] * len(sums),
        heads=heads,
        monoid=monoid,
        narrow_state=[False] * len(monoid.dtypes),
        message=heads.split(message),
        of_row=heads.split(lambda row, column: [one.base(row, column) for one in sums]),
        row_types=[one.dtype for one in sums],
        finish=finish,
    )
    return run_pass(work, plan, ordering, table, lambda: _detour(sums, plan, table))


def _detour(
    sums: Sequence[Operands], plan: Segments | TouchedRows, table: ir.TensorBox | None
) -> Launch | None:
    """Emits all launches of the plan's detour but the last, which finishes the accumulators."""
    first = sums[0]
    if (when := detour_gate(first.site, plan)) is SHUT:
        return None
    assert plan.detour
    loads = [one.by_cell(accumulate(one, plan.detour.plan, when).finished()) for one in sums]
    results = Producer(
        lambda *at: [load(*at) for load in loads],
        [first.rows, first.width],
        *(one.dtype for one in sums),
    )
    if table is None:
        return cellwise(results, space=first.space(), when=when)
    return cellwise(results, updates={"table": Pointer(table, first.offsets_in(table))}, when=when)


def run_pass(
    work: Pass,
    plan: Segments | TouchedRows,
    ordering: Ordering,
    table: ir.TensorBox | None = None,
    emit_detour: Callable[[], Launch | None] = lambda: None,
) -> list[Any]:
    """The result for each target. A narrow one that nothing reads is None."""
    wide = [one for one, narrow in zip(work.targets, work.are_narrow, strict=True) if not narrow]
    first, heads, dtypes, hubs = wide[0], work.heads, work.monoid.dtypes, ordering.hubs
    width, device, columns = first.width, first.device, [heads.count, heads.width]
    extents = [first.entries, *columns]

    def by_position(position: Expr, row: Expr, head: Expr, within: Expr) -> Any:
        return work.message(ordering.entry(position), head, within)

    hoisted = None
    if plan.large and width != 1:
        hoisted = ordering.hoister.hoist(
            work.message, extents, device, first, plan.hoists_apart, work.hoists_by_head
        )
    detour = emit_detour()  # Its updates would have kept the sort from carrying what is hoisted.
    gathers = hoisted is not None or (plan.large and first.problem.gathers)
    message = Producer(
        hoisted or by_position,
        [first.entries, first.rows, *columns],
        *dtypes,
        points=product(extents),
    )
    itemsize = _narrowest_itemsize(message, first)
    of_head = replace(first.problem, width=size_hint(heads.width), gathers=gathers)
    tiles = segment_tiles(of_head, itemsize, plan.tune, work.sums_over_heads)
    pieces = hubs.capacity if hubs else 0

    def grid(tile: Config) -> Expr:
        """Programs take turns on the tiles, since only the device knows how many hold pieces."""
        blocks = heads.tile_count(1, tile)
        enough = -(-2 * first.gpu.resident_programs // max(size_hint(blocks), 1))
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
        "of_row": Producer(work.of_row, [first.rows, *columns], *work.row_types),
        "message": message,
    }
    updates = {} if table is None else {"table": Pointer(table, first.offsets_in(table))}
    arrays, outputs = {}, list[str | None]()
    for target, is_narrow in zip(work.targets, work.are_narrow, strict=True):
        name = f"by_head{len(outputs)}" if is_narrow and target.site.node.users else None
        if name:
            order = [*target.site.rows, *target.site.columns]
            arrays[name] = dense_layout(device, target.dtype, target.shape, order)
        outputs.append(name if is_narrow else "consumed")
    if hubs:
        sizes |= {"PIECE": PIECE, "FAN_IN": FAN_IN, "at_arrivals": hubs.counters.at_arrivals}
        sizes["VECTOR"] = VECTOR_BYTES // itemsize
        producers |= {
            "piece_count": by_item(hubs.piece_count),
            "hub_count_of": by_item(hubs.hub_count),
            "nth_of": by_item(hubs.nth),
        }
        updates["workspace"] = Pointer(hubs.counters.tensor, starts_zeroed=True)
        most_blocks = heads.tile_count(1, min(tiles, key=lambda tile: tile["COLUMNS"]))
        for number, (dtype, is_narrow) in enumerate(zip(dtypes, work.narrow_state, strict=True)):
            size = most_blocks * sizes["VECTOR"] if is_narrow else width
            arrays[f"partials{number}"] = dense_layout(device, dtype, [pieces * size + 1])
    launch = Launch(
        "sorted_segments",
        configs=lambda _: tiles,
        grid=grid,
        sizes=sizes,
        options={
            "dtypes": dtypes,
            "narrow": work.narrow_state,
            "outputs": outputs,
            "has_heads": heads.count != 1,
            "has_hubs": hubs is not None,
            "in_place": table is not None,
            "gathers": gathers,
            "unroll": _UNROLL,
        },
        producers=producers,
        functions=_functions(work),
        updates=updates,
        arrays=arrays,
        results=[target.layout() for target in wide] if table is None else [],
        space=first.space() if table is None else None,
        aligned=[width],
        decisions=[Decision(target.site.node, plan.reason) for target in work.targets],
        load_eviction=load_evictions(first, Producer(work.message, extents, *dtypes)),
        store_eviction=store_eviction(first),
        when=~detour.when if detour else OPEN,
        otherwise=detour and replace(detour, when=OPEN),
    )
    buffer = LaunchBuffer(launch, device)
    if table is not None:
        return [table]
    results = iter(buffer.results)
    made = (
        next(results) if name == "consumed" else buffer.arrays.get(name or "") for name in outputs
    )
    return [None if one is None else ir.TensorBox.create(one) for one in made]


def _functions(work: Pass) -> dict[str, Function]:
    size = len(work.monoid.dtypes)

    def finish(*operands: Any) -> tuple[Any, ...]:
        return tuple(work.finish(operands[:size], operands[size], operands[size + 1 :]))

    dtypes = [*work.monoid.dtypes, torch.int64, *map(upcast_compute_type, work.row_types)]
    return monoid_functions(work.monoid) | {"finish": Function(finish, dtypes)}


def count_segments(operands: Operands, plan: Count, ordering: Ordering) -> ir.TensorBox:
    """A sum of equal values needs only the length of each segment."""
    reduction = operands.reduction

    def load(row: Expr, column: Expr, base: Any) -> Any:
        count = ordering.count(row)
        total = ops.mul(ops.to_dtype(count, reduction.value_type), operands.message(0, column))
        return reduction.finish([total], count, base)

    if (when := detour_gate(operands.site, plan)) is SHUT:
        return stored(operands.lazy_output(load), operands.layout())
    assert plan.detour
    extents, space = [operands.rows, operands.width], operands.space()
    ways = (~when, load), (OPEN, accumulate(operands, plan.detour.plan, when).finished())
    variants = [
        cellwise(
            Producer(operands.by_cell(way), extents, operands.dtype),
            results=[operands.layout()],
            space=space,
            when=gate,
        )
        for gate, way in ways
    ]
    return emit(first_of(variants), operands.device)[0]


def _narrowest_itemsize(message: Producer, target: Target) -> int:
    """Among the floats read. The backward of an embedding sums float32, but loads halves."""
    dtypes = [V.graph.get_dtype(name) for name in message.reads]
    return min(dtype.itemsize for dtype in [target.dtype, *filter(_is_float, dtypes)])


def _is_float(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point)
