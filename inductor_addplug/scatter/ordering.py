"""Orderings: the entries, listed so that those of one row are neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V, ops

from ..inductor.buffers import as_producer, emit, filled, pointwise, reader, stable_sort, stored
from ..inductor.launch import Launch, Pointer, dense_layout
from ..inductor.sizes import Expr, ceil_div, fits_int32, holds
from .operands import Operands
from .plan import ScatterPlan, counter_replicas, plan_radix
from .radix import radix_sort

_RANK_TILE = 128  # one warp, so that finding runs needs no barrier
_SPREAD_CELLS = 2048
_PLACE_TILE = 256


@dataclass(frozen=True)
class Ordering:
    """Segment `s` fills `count(s)` positions from `first(s)` on."""

    entries: Any  # a tensor: the entry at each position
    segments: Expr
    first: Callable[[Expr], Any]
    count: Callable[[Expr], Any]
    row_at: Callable[[Expr], Any] | None = None  # by position, if the sort left that at hand
    touched_rows_only: bool = False  # segment `s` is then of `row_at(s)`, and otherwise of row `s`

    def entry(self, position: Expr) -> Expr:
        number, (size,) = reader(self.entries)(position), self.entries.get_size()
        return ops.indirect_indexing(
            ops.to_dtype(number, torch.int64), size, check=False, wrap_neg=False
        )


def order_by_counting(operands: Operands) -> Ordering:
    """The fastest ordering. Within a row, entries stand as the race for its counter left them."""
    rows, entries, device = operands.rows, operands.entries, operands.device
    dtype = torch.int32 if fits_int32([entries]) else torch.int64
    replicas = counter_replicas(operands.site.problem)
    counters = {"counters": Pointer(filled(0, replicas * rows + 1, dtype, device))}
    sizes = {"entries": entries, "rows": rows, "REPLICAS": replicas, "RANK_TILE": _RANK_TILE}
    by_entry, by_row = dense_layout(device, dtype, [entries]), dense_layout(device, dtype, [rows])
    row = {"row_of": operands.row_producer()}

    def run(template: str, count: Expr, tile: int, warps: int, **fields: Any) -> list[Any]:
        launch = Launch(
            template,
            configs=lambda _: [{"TILE": tile, "num_warps": warps}],
            programs=lambda _: ceil_div(count, tile),
            sizes=sizes,
            **fields,
        )
        return emit(launch, device)

    (ranks,) = run(
        "rank_entries",
        entries,
        _RANK_TILE,
        1,
        producers=row,
        updates=counters,
        arrays={"ranks": by_entry},
    )
    firsts, counts = run(
        "spread_rows",
        rows,
        _SPREAD_CELLS // replicas,
        4,
        updates=counters,
        arrays={"firsts": by_row, "counts": by_row},
    )
    (order,) = run(
        "place_entries",
        entries,
        _PLACE_TILE,
        4,
        producers=row | {"rank_of": as_producer(ranks)},
        updates=counters,
        arrays={"order": by_entry},
    )
    return Ordering(order, rows, reader(firsts), reader(counts))


def order_stably(operands: Operands, plan: ScatterPlan) -> Ordering:
    """Entries of a row keep their order. With `touched_rows_only`, no work grows with the rows."""
    rows, entries, device = operands.rows, operands.entries, operands.device
    touched_rows_only, radix = plan.touched_rows_only, plan_radix(operands.site.problem)
    if plan.large and fits_int32([rows, entries]) and holds(sympy.Le(rows, radix.reach)):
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
        programs=lambda config: ceil_div(entries, config["TILE"]),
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
