"""Orderings: the entries, listed so that those of one row are neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.virtualized import ops

from ...inductor.buffers import reader
from ...inductor.sizes import Expr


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
