"""Spans: fixed runs of neighbouring items that are totalled ahead, so that no sum is long."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import ops

from ..inductor.buffers import by_row, emit, filled, reader
from ..inductor.launch import Launch, Pointer, Producer, dense_layout
from ..inductor.sizes import Expr, ceil_div, fits_int32
from ..tiles import Config
from .caching import load_evictions
from .groups import Groups
from .operands import Operands

Load = Callable[..., Any]

_PROGRAMS_PER_CORE = 32  # the most that a core holds at once


@dataclass(frozen=True)
class Spans:
    """Of `count` spans, those that the first `slots_used()` slots name. A slot may hold -1."""

    count: Expr
    span_in: Callable[[Expr], Any]
    slots_used: Callable[[], Any]

    @classmethod
    def among(cls, count: Expr, span_in: Callable[[Expr], Any] | None = None) -> "Spans":
        span_in = span_in or (lambda slot: ops.index_expr(slot, torch.int64))
        return cls(count, span_in, lambda: ops.index_expr(sympy.sympify(count), torch.int64))

    @property
    def room(self) -> Expr:
        return self.count + 1  # Inductor mishandles an extent that may be zero

    def listed(self, device: torch.device) -> "Spans":
        """The same spans, with no empty slot among them."""
        dtype = torch.int32 if fits_int32([self.count]) else torch.int64
        cursor = filled(0, 1, dtype, device)
        launch = Launch(
            "list_spans",
            configs=lambda _: [{"TILE": 128, "num_warps": 4}],
            programs=lambda config: ceil_div(self.count, config["TILE"]),
            sizes={"spans": self.count},
            producers={"span_in": Producer(self.span_in, [self.room], torch.int64)},
            updates={"cursor": Pointer(cursor)},
            arrays={"listed": dense_layout(device, dtype, [self.room])},
        )
        listed, used = reader(*emit(launch, device)), reader(cursor)
        return Spans(self.count, listed, lambda: used(0))

    def totals(
        self,
        item: Load,
        groups: Groups,
        fan: int,
        operands: Operands,
        tile: Config,
        cores: int,
    ) -> Callable[[Expr, Expr], Any]:
        """Totals of `fan` items each, by span and column. Those of other spans stay unset."""
        reduction, device, width = operands.reduction, operands.device, groups.count * groups.width
        items = Producer(item, [self.room * fan, groups.count, groups.width], reduction.dtype)
        # The items of a span are loaded together. Plain ones are cheap to keep in flight.
        unroll = min(fan, 8 if items.body.indirect_vars else 16)
        launch = Launch(
            "span_totals",
            configs=lambda _: [tile],
            programs=lambda tile: sympy.Min(
                groups.tile_count(self.count, tile), _PROGRAMS_PER_CORE * cores
            ),
            sizes={**groups.sizes, "FAN": fan},
            options={"unroll": unroll, "grouped": groups.count != 1},
            producers={
                "item": items,
                "span_in": Producer(self.span_in, [self.room], torch.int64),
                "slots_used": Producer(lambda _: self.slots_used(), [1], torch.int64),
            },
            functions=reduction.functions,
            arrays={"totals": dense_layout(device, reduction.dtype, [self.room * width])},
            aligned=[width],
            load_eviction=load_evictions(operands),
        )
        return by_row(emit(launch, device)[0], width)
