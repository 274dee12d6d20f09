"""A counting sort of the entries by row: the fastest ordering, but not a stable one."""

from typing import Any

import torch

from ...inductor.buffers import as_producer, emit, filled, reader
from ...inductor.launch import Launch, Pointer, dense_layout
from ...inductor.sizes import Expr, ceil_div, fits_int32
from ..operands import Operands
from .ordering import Ordering
from .plan import counter_replicas

_HISTOGRAM_TILE = 128  # One warp takes it, so that finding runs needs no barrier.
_OFFSETS_CELLS = 2048
_SCATTER_TILE = 256


def order_by_counting(operands: Operands) -> Ordering:
    """The fastest ordering. Within a row, entries stand as the race for its counter left them."""
    rows, entries, device = operands.rows, operands.entries, operands.device
    dtype = torch.int32 if fits_int32([entries]) else torch.int64
    replicas = counter_replicas(operands.problem, operands.gpu)
    counters = {"counters": Pointer(filled(0, replicas * rows + 1, dtype, device))}
    sizes = {"entries": entries, "rows": rows, "REPLICAS": replicas, "RANK_TILE": _HISTOGRAM_TILE}
    by_entry, by_row = dense_layout(device, dtype, [entries]), dense_layout(device, dtype, [rows])
    row = {"row_of": operands.row_producer()}

    def run(template: str, count: Expr, tile: int, warps: int, **fields: Any) -> list[Any]:
        launch = Launch(
            template,
            configs=lambda _: [{"TILE": tile, "num_warps": warps}],
            grid=lambda _: ceil_div(count, tile),
            sizes=sizes,
            **fields,
        )
        return emit(launch, device)

    (ranks,) = run(
        "counting_histogram",
        entries,
        _HISTOGRAM_TILE,
        1,
        producers=row,
        updates=counters,
        arrays={"ranks": by_entry},
    )
    firsts, counts = run(
        "counting_offsets",
        rows,
        _OFFSETS_CELLS // replicas,
        4,
        updates=counters,
        arrays={"firsts": by_row, "counts": by_row},
    )
    (order,) = run(
        "counting_scatter",
        entries,
        _SCATTER_TILE,
        4,
        producers=row | {"rank_of": as_producer(ranks)},
        updates=counters,
        arrays={"order": by_entry},
    )
    return Ordering(order, rows, reader(firsts), reader(counts))
