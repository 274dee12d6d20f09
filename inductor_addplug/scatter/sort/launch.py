"""The launch that makes an ordering. It is the whole sort, or ends a long radix sort."""

import dataclasses
from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir

from ...inductor.buffers import LaunchBuffer, reader
from ...inductor.gates import OPEN, Gate
from ...inductor.launch import Launch, Pointer, Producer, dense_layout
from ...inductor.sizes import ceil_div
from ...sites.scatter import ScatterSite
from ..operands import Destinations, Load
from . import layout
from .ordering import Extents, Ordering, Source, read_ordering
from .passes import sort_by_passes
from .plan import CountingSort, LongRadixSort, RadixSort, SortPlan
from .workspace import PHASE_COUNTERS, Counters


def extents_of(site: ScatterSite, touched_rows_only: bool = False) -> Extents:
    segments = site.entry_count if touched_rows_only else site.row_count
    offsets = layout.offsets(segments, site.entry_count)
    starts = dict(zip(offsets, ir.convert_shape_to_inductor(offsets.values()), strict=True))
    segments, entries, pieces = ir.convert_shape_to_inductor(
        [segments, site.entry_count, layout.most_pieces(site.entry_count)]
    )
    return Extents(segments, entries, pieces, starts)


def sort(
    destinations: Destinations,
    plan: SortPlan,
    counters: Counters,
    is_saved: bool = False,
    when: Gate = OPEN,
) -> tuple[ir.TensorBox, Ordering]:
    dtype = counters.tensor.get_dtype()
    rows, entries, device = destinations.rows, destinations.entries, destinations.device
    tile = plan.tile
    is_sorted = isinstance(plan, CountingSort) and plan.is_sorted
    touched_rows_only = not isinstance(plan, CountingSort) and plan.touched_rows_only
    extents = extents_of(destinations.site, touched_rows_only)
    tiles = sympy.Max(ceil_div(entries, tile["TILE"]), 1)
    most_tiles = sympy.Max(tiles, ceil_div(extents.segments, tile["WINDOW"]), tile.get("DIGITS", 1))
    grid = sympy.Min(most_tiles, plan.programs)
    sizes = {"entries": entries, "segments": extents.segments, "PIECE": layout.PIECE}
    sizes["at_phases"] = counters.at_phases
    sizes |= {f"at_{name}": start for name, start in extents.offsets.items()}
    arrays = {"ordering": extents.offsets["end"]}
    options = {
        "pause_ns": layout.PAUSE_NS,
        "keeps_entries": is_saved,
        "is_sorted": is_sorted,
        "touched_rows_only": touched_rows_only,
    }
    match plan:
        case CountingSort(replicas=replicas):
            template, producers = "counting_sort", {"row_of": destinations.row_producer()}
            sizes |= {"REPLICAS": replicas, "at_counters": counters.at_phases + PHASE_COUNTERS}
            arrays |= {} if is_sorted else {"ranks": entries}
        case RadixSort():
            template, producers = "radix_sort", {"row_of": destinations.row_producer()}
            sizes["rows"] = rows
            arrays["scratch"] = (3 * tiles + grid) * tile["TILE"] + (2 * tiles + 1) * tile["DIGITS"]
        case LongRadixSort():
            template, producers = "radix_lists", sort_by_passes(destinations, plan, counters, when)
    launch = Launch(
        template,
        configs=lambda _: [tile],
        grid=lambda _: grid,
        sizes=sizes,
        options=options,
        most_registers=plan.registers,
        producers={**producers, "payloads": []},
        updates={"workspace": Pointer(counters.tensor, starts_zeroed=True)},
        arrays={name: dense_layout(device, dtype, [size]) for name, size in arrays.items()},
        when=when,
    )
    buffer = LaunchBuffer(launch, device)

    def carry(loads: Sequence[tuple[Load, torch.dtype]]) -> list[Load]:
        if buffer.launch is not launch:  # It carries the payload of an earlier sum.
            return []
        payloads = [Producer(load, [entries], dtype) for load, dtype in loads]
        layouts = {
            f"payload{number}": dense_layout(device, dtype, [entries])
            for number, (_, dtype) in enumerate(loads)
        }
        longer = dataclasses.replace(
            launch,
            producers={**launch.producers, "payloads": payloads},
            arrays={**launch.arrays, **layouts},
        )
        if not buffer.postpone_as(longer):
            return []
        return [reader(ir.TensorBox.create(buffer.arrays[name])) for name in layouts]

    def keep_entries() -> None:
        options["keeps_entries"] = True

    tensor = ir.TensorBox.create(buffer)
    source = Source(is_sorted, carry, keep_entries, when)
    return tensor, read_ordering(tensor, extents, counters, source)
