"""PartialSums: fixed runs of neighbouring items that are totalled ahead, so that no sum is long."""

from collections.abc import Callable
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
from ..operands import Operands

Load = Callable[..., Any]

_PROGRAMS_PER_CORE = 32  # the most that a core holds at once


@dataclass(frozen=True)
class PartialSums:
    """Of `count` partials, those that the first `slots_used()` slots name. A slot may hold -1."""

    count: Expr
    partial_in: Callable[[Expr], Any]
    slots_used: Callable[[], Any]

    @classmethod
    def among(cls, count: Expr, partial_in: Callable[[Expr], Any] | None = None) -> "PartialSums":
        partial_in = partial_in or (lambda slot: ops.index_expr(slot, torch.int64))
        return cls(count, partial_in, lambda: ops.index_expr(sympy.sympify(count), torch.int64))

    @property
    def room(self) -> Expr:
        return self.count + 1  # Inductor mishandles an extent that may be zero

    def listed(self, device: torch.device) -> "PartialSums":
        """The same partials, with no empty slot among them."""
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
        self,
        item: Load,
        heads: Heads,
        fan_in: int,
        operands: Operands,
        tile: Config,
        sm_count: int,
    ) -> Callable[[Expr, Expr], Any]:
        """Partial sums of `fan_in` items each, by column. Those that no row uses stay unset."""
        reduction, device, width = operands.reduction, operands.device, heads.count * heads.width
        items = Producer(item, [self.room * fan_in, heads.count, heads.width], reduction.dtype)
        # The items of a partial are loaded together. Plain ones are cheap to keep in flight.
        unroll = min(fan_in, 8 if items.body.indirect_vars else 16)
        launch = Launch(
            "partial_sums",
            configs=lambda _: [tile],
            grid=lambda tile: sympy.Min(
                heads.tile_count(self.count, tile), _PROGRAMS_PER_CORE * sm_count
            ),
            sizes={**heads.sizes, "FAN_IN": fan_in},
            options={"unroll": unroll, "has_heads": heads.count != 1},
            producers={
                "item": items,
                "partial_in": Producer(self.partial_in, [self.room], torch.int64),
                "slots_used": Producer(lambda _: self.slots_used(), [1], torch.int64),
            },
            functions=reduction.functions,
            arrays={"totals": dense_layout(device, reduction.dtype, [self.room * width])},
            aligned=[width],
            load_eviction=load_evictions(operands),
        )
        return by_row(emit(launch, device)[0], width)
