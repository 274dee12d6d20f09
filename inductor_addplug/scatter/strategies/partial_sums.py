"""Partial sums: fixed runs of neighbouring items are totalled ahead, so that no sum is long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import ops

from ...hardware.tiles import Config
from ...inductor.buffers import by_row, emit, filled, reader
from ...inductor.launch import Launch, Pointer, Producer, dense_layout
from ...inductor.sizes import Expr, ceil_div, fits_int32
from ..eviction import load_evictions
from ..heads import Heads
from ..operands import Load, Operands


@dataclass(frozen=True)
class PartialSums:
    """Of `count` partial sums, those that the first `slots_used()` slots name. -1 names none."""

    count: Expr
    partial_in: Callable[[Expr], Any]
    slots_used: Callable[[], Any]

    @classmethod
    def among(cls, count: Expr, partial_in: Callable[[Expr], Any] | None = None) -> "PartialSums":
        partial_in = partial_in or (lambda slot: ops.index_expr(slot, torch.int64))
        return cls(count, partial_in, lambda: ops.index_expr(sympy.sympify(count), torch.int64))

    @property
    def room(self) -> Expr:
        return self.count + 1  # The spare one keeps buffers and loops from being empty.

    def listed(self, device: torch.device) -> "PartialSums":
        """The same partial sums, with no empty slot among them."""
        dtype = torch.int32 if fits_int32([self.count]) else torch.int64
        cursor = filled(0, 1, dtype, device)
        launch = Launch(
            "list_partial_sums",
            configs=lambda _: [{"TILE": 128, "num_warps": 4}],
            grid=lambda config: ceil_div(self.count, config["TILE"]),
            sizes={"partials": self.count},
            producers={"partial_in": Producer(self.partial_in, [self.room], torch.int64)},
            updates={"cursor": Pointer(cursor)},
            arrays={"listed": dense_layout(device, dtype, [self.room])},
        )
        listed, used = reader(*emit(launch, device)), reader(cursor)
        return PartialSums(self.count, listed, lambda: used(0))

    def totals(
        self, item: Sequence[Load], heads: Heads, fan_in: int, operands: Operands, tile: Config
    ) -> list[Load]:
        """The states of `fan_in` items each, by column. Those that no slot names stay unset."""
        reduction, device, width = operands.reduction, operands.device, heads.count * heads.width
        items = operands.state_producers(item, [self.room * fan_in, heads.count, heads.width])
        # The items of one sum are loaded together. Plain loads are cheap to keep in flight.
        unroll = min(fan_in, 8 if items[0].body.indirect_vars else 16)
        programs, dtypes = operands.gpu.resident_programs, reduction.monoid.dtypes
        launch = Launch(
            "partial_sums",
            configs=lambda _: [tile],
            grid=lambda tile: sympy.Min(heads.tile_count(self.count, tile), programs),
            sizes={**heads.sizes, "FAN_IN": fan_in},
            options={"dtypes": dtypes, "unroll": unroll, "has_heads": heads.count != 1},
            producers={
                "item": items,
                "partial_in": Producer(self.partial_in, [self.room], torch.int64),
                "slots_used": Producer(lambda _: self.slots_used(), [1], torch.int64),
            },
            functions=reduction.functions,
            arrays={
                f"totals{number}": dense_layout(device, dtype, [self.room * width])
                for number, dtype in enumerate(dtypes)
            },
            aligned=[width],
            load_eviction=load_evictions(operands),
        )
        return [by_row(totals, width) for totals in emit(launch, device)]
