"""Orderings as a lowering reads them: the entries, listed so that those of a row are neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from ...inductor.buffers import reader
from ...inductor.gates import Gate
from ...inductor.sizes import Expr
from ..hoisting import Carry, Hoister
from .workspace import Counters

Lookup = Callable[[Expr], Any]


class Hubs(NamedTuple):
    """The long rows, which are cut into pieces. `sorted_segments` says how they are summed."""

    capacity: Expr  # the most pieces that there can be
    piece_count: Lookup
    hub_count: Lookup
    nth: Lookup
    counters: Counters


@dataclass(frozen=True)
class Ordering:
    """`layout.py` explains the parts."""

    segments: Expr
    entry: Callable[[Expr], Expr]  # by position
    start: Lookup  # by segment
    count: Lookup
    first: Lookup  # by item
    length: Lookup
    row: Lookup
    hoister: Hoister  # Scatters that share the ordering share what is stored in its order.
    hubs: Hubs | None = None

    @classmethod
    def of_ranges(cls, rows: Expr, start: Lookup, count: Lookup) -> "Ordering":
        """Of entries that are in order already, with a known range for each row."""

        def row(item: Expr) -> Any:
            return ops.index_expr(item, torch.int64)

        return cls(rows, lambda position: position, start, count, start, count, row, Hoister())


class Extents(NamedTuple):
    segments: Expr
    entries: Expr
    pieces: Expr
    offsets: dict[str, Expr]


class Source(NamedTuple):
    """The sort behind an ordering, where it runs in the same graph."""

    is_sorted: bool
    carry: Carry
    keep_entries: Callable[[], None]  # It stores the entries' numbers only if asked to.
    when: Gate  # Where this gate is shut, nothing may be read from the ordering.


def read_ordering(
    tensor: ir.TensorBox,
    extents: Extents,
    counters: Counters,
    source: Source | None = None,
) -> Ordering:
    read, at = reader(tensor), extents.offsets

    def part(name: str) -> Lookup:
        return lambda number: read(at[name] + number)

    def entry(position: Expr) -> Expr:
        if source and source.is_sorted:
            return position
        if source:
            source.keep_entries()
        number = ops.to_dtype(part("entries")(position), torch.int64)
        return ops.indirect_indexing(number, extents.entries, check=False, wrap_neg=False)

    hubs = Hubs(extents.pieces, part("piece_count"), part("hub_counts"), part("nths"), counters)
    return Ordering(
        extents.segments,
        entry,
        start=part("starts"),
        count=part("counts"),
        first=part("firsts"),
        length=part("lengths"),
        row=part("rows"),
        hoister=Hoister(entry, source.carry, source.when) if source else Hoister(entry),
        hubs=hubs,
    )
