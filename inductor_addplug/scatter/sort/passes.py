"""The passes of a long radix sort, at two launches each."""

from typing import Any

import sympy

from ...hardware.tiles import Config
from ...inductor.buffers import as_producer, emit
from ...inductor.gates import Gate
from ...inductor.launch import Launch, Pointer, Producer, dense_layout
from ...inductor.sizes import Expr, ceil_div
from ..operands import Destinations
from .layout import PAUSE_NS
from .plan import LongRadixSort
from .workspace import Counters

_UPSWEEP_WARPS = 4


def sort_by_passes(
    destinations: Destinations, plan: LongRadixSort, counters: Counters, when: Gate
) -> dict[str, Producer]:
    """The rows in ascending order, and the entry that each came from."""
    entries, device, dtype = destinations.entries, destinations.device, counters.tensor.get_dtype()
    tile, digits = plan.sweep, plan.sweep["DIGITS"]
    tiles = sympy.Max(ceil_div(entries, tile["TILE"]), 1)
    workspace = {"workspace": Pointer(counters.tensor)}

    def run(
        template: str, config: Config, grid: Expr, arrays: dict[str, Expr], **fields: Any
    ) -> list[Any]:
        layouts = {name: dense_layout(device, dtype, [size]) for name, size in arrays.items()}
        launch = Launch(
            template, lambda _: [config], lambda _: grid, arrays=layouts, when=when, **fields
        )
        return emit(launch, device)

    sizes, listed = {"entries": entries, "tiles": tiles}, {"keys": entries, "order": entries}
    producers = {"key_of": Producer(destinations.row, [entries], dtype)}
    for number in range(plan.passes):
        scalars = {"low_bit": number * tile["DIGIT_BITS"]}
        counts, *first_lists = run(
            "radix_upsweep",
            tile | {"num_warps": _UPSWEEP_WARPS},
            tiles,
            {"counts": digits * tiles} | ({} if number else listed),
            sizes=sizes | {"counters": counters.tensor.get_numel()},
            scalars=scalars,
            options={"is_first": number == 0},
            producers={"key_of": producers["key_of"]},
            updates={} if number else workspace,
        )
        # A downsweep is slow to compile. The first reads lists too, so one kernel serves all.
        producers = _readers(*first_lists) if first_lists else producers
        moved = {"next_keys": entries, "next_order": entries}
        keys, order, *_ = run(
            "radix_downsweep",
            tile,
            digits + tiles,
            moved | {"scanned": digits * (tiles + 1), "all_words": tiles * tile["TILE"]},
            sizes=sizes | {"at_phases": counters.at_phases},
            scalars=scalars,
            options={"pause_ns": PAUSE_NS},
            producers=producers,
            updates=workspace | {"tallied": Pointer(counts)},
        )
        producers = _readers(keys, order)
    return producers


def _readers(keys: Any, order: Any) -> dict[str, Producer]:
    return {"key_of": as_producer(keys), "entry_of": as_producer(order)}
