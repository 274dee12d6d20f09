"""A stable radix sort of the entries by row, on no more bits than the rows need."""

from typing import Any

import torch
from torch._inductor.virtualized import ops

from ...hardware.tiles import Config
from ...inductor.buffers import as_producer, emit
from ...inductor.launch import Launch, Producer, dense_layout
from ...inductor.sizes import Expr, ceil_div
from ..operands import Operands
from .plan import RadixPlan


def radix_sort(operands: Operands, plan: RadixPlan) -> tuple[Any, Any]:
    """The rows in ascending order, and the entry that each came from. Both are int32."""
    entries, device, digits = operands.entries, operands.device, 2**plan.digit_bits
    tiles = ceil_div(entries, plan.tile)
    room = tiles if tiles.is_number else tiles + 1  # An empty input still starts one program.
    sizes = {"entries": entries, "tiles": tiles, "DIGITS": digits, "TILE": plan.tile}

    def run(
        template: str, config: Config, grid: Expr, arrays: dict[str, Expr], **fields: Any
    ) -> list[Any]:
        layouts = {name: dense_layout(device, torch.int32, [n]) for name, n in arrays.items()}
        launch = Launch(template, lambda _: [config], lambda _: grid, arrays=layouts, **fields)
        return emit(launch, device)

    key = operands.row_producer()
    entry = Producer(lambda at: ops.index_expr(at, torch.int32), [entries], torch.int32)
    for number in range(plan.passes):
        shifted = sizes | {"SHIFT": number * plan.digit_bits}
        counts, *checked = run(
            "radix_upsweep",
            {"num_warps": max(plan.tile // 256, 1)},
            tiles,
            {"counts": digits * room} | ({} if number else {"keys": entries}),
            sizes=shifted,
            options={"is_first": number == 0},
            producers={"key_of": key},
        )
        key = as_producer(*checked) if checked else key
        earlier, totals = run(
            "radix_scan",
            {"BATCH": 2048, "num_warps": 8},
            digits,
            {"earlier": digits * room, "totals": digits},
            sizes=sizes,
            producers={"count_of": as_producer(counts)},
        )
        tallies = {"count_of": counts, "earlier_of": earlier, "total_of": totals}
        keys, order, _ = run(
            "radix_downsweep",
            {"PART": min(plan.tile, 512), "num_warps": 1},
            tiles,
            {"keys": entries, "order": entries, "sorted_words": room * plan.tile},
            sizes=shifted | {"TILE_BITS": plan.tile.bit_length() - 1},
            producers={name: as_producer(tally) for name, tally in tallies.items()}
            | {"key_of": key, "entry_of": entry},
        )
        key, entry = as_producer(keys), as_producer(order)
    return keys, order
