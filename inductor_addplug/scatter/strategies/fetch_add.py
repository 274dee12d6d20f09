"""The two halves of `fetch_add` that need an ordering: ranks, and serial sums of each row."""

from dataclasses import replace
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from ...inductor.buffers import emit, pointwise, reader
from ...inductor.launch import Decision, Launch, Producer, dense_layout
from ...inductor.sizes import Expr, ceil_div, ravel
from ..heads import Heads
from ..operands import Operands
from ..plan_types import Ranks, Replay
from ..sort.ordering import Ordering
from ..tiling import segment_tiles


def rank_within_rows(operands: Operands, plan: Ranks, ordering: Ordering) -> ir.TensorBox:
    entries = operands.entries

    def rank(position: Expr) -> Any:
        row = operands.row(ordering.entry(position))
        first = ordering.start(ops.indirect_indexing(row, operands.rows, wrap_neg=False))
        return ops.sub(ops.index_expr(position, torch.int64), ops.to_dtype(first, torch.int64))

    launch = Launch(
        "unsort",
        configs=lambda _: [{"TILE": 256, "num_warps": 4}],
        grid=lambda config: ceil_div(entries, config["TILE"]),
        sizes={"entries": entries},
        producers={
            "entry_at": _entry_producer(operands, ordering),
            "value_at": Producer(rank, [entries], torch.int64),
        },
        arrays={"unsorted": dense_layout(operands.device, torch.int64, [entries])},
        decisions=[Decision(operands.site.node, plan.reason)],
    )
    return emit(launch, operands.device)[0]


def serial_fetch_add(operands: Operands, plan: Replay, ordering: Ordering) -> list[ir.TensorBox]:
    rows, entries, width = operands.rows, operands.entries, operands.width
    device, dtype = operands.device, operands.dtype
    tiles = segment_tiles(replace(operands.problem, gathers=False), dtype.itemsize, tune=False)
    launch = Launch(
        "serial_fetch_add",
        configs=lambda _: tiles,
        grid=lambda tile: Heads(1, width).tile_count(rows, tile),
        sizes={"rows": rows, "width": width},
        producers={
            "first_of": Producer(ordering.start, [rows], torch.int64),
            "count_of": Producer(ordering.count, [rows], torch.int64),
            "entry_at": _entry_producer(operands, ordering),
            "message": operands.message_producer(),
            "base": Producer(operands.base, [rows, width], dtype),
        },
        arrays={
            "found": dense_layout(device, dtype, [entries, width]),
            "last": dense_layout(device, torch.int64, [entries]),
        },
        aligned=[width],
        decisions=[Decision(operands.site.node, plan.reason)],
    )
    found, last = emit(launch, device)
    read, columns = reader(found), operands.site.columns

    def load(*point: Expr) -> Any:
        return read(point[0], ravel([point[axis] for axis in columns], operands.column_extents))

    return [pointwise(load, operands.iteration_shape, dtype, device), last]


def _entry_producer(operands: Operands, ordering: Ordering) -> Producer:
    def entry(position: Expr) -> Any:
        return ops.index_expr(ordering.entry(position), torch.int64)

    return Producer(entry, [operands.entries], torch.int64)
