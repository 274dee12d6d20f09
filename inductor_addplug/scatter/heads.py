"""Heads: runs of columns that share a factor, as the features of one attention head do.

In `weight[e, h] * x[src[e], h, c]`, a tile that stays inside one `h` loads the weight once for
each entry. One that crossed heads would load it for each element.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
from torch._inductor.sizevars import SimplifyIndexing
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from ..hardware.targets import SECTOR_BYTES
from ..hardware.tiles import Config
from ..inductor.sizes import Expr, ceil_div
from .operands import Operands


@dataclass(frozen=True)
class Heads:
    count: Expr
    width: Expr

    @classmethod
    def of(cls, operands: Operands) -> "Heads":
        """One head of all columns, if no operand is constant over a run of them."""
        width = operands.width
        if width.is_number and width > 1:
            for run in _runs(operands.message_producer().body):
                # A narrower head would waste part of each sector that it gathers.
                if width % run == 0 and run * operands.dtype.itemsize >= SECTOR_BYTES:
                    return cls(width // run, run)
        return cls(1, width)

    @property
    def sizes(self) -> dict[str, Expr]:
        return {"heads": self.count, "head_width": self.width}

    def column(self, head: Expr, within: Expr) -> Expr:
        return within if self.count == 1 else head * self.width + within

    def tile_count(self, rows: Expr, tile: Config) -> Expr:
        return ceil_div(rows, tile["ROWS"]) * self.count * ceil_div(self.width, tile["COLUMNS"])

    def split(self, load: Callable[[Expr, Expr], Any]) -> Callable[[Expr, Expr, Expr], Any]:
        """From a function of item and column, to one of item, head and place in the head."""

        def load_in_head(item: Expr, head: Expr, within: Expr) -> Any:
            extents = (head, self.count), (within, self.width)
            ranges = {at: sympy.sympify(extent) for at, extent in extents if at.is_Symbol}
            with V.set_ops_handler(SimplifyIndexing(V.get_ops_handler(), ranges)):
                return load(item, self.column(head, within))

        return load_in_head


def _runs(body: Any) -> Iterator[Expr]:
    """The numbers by which the body's addresses divide the column."""
    _, column = body.iter_vars
    for index in body.indexing_exprs.values():
        index = V.graph.sizevars.simplify_with_ranges(index, body.var_ranges)
        for division in sorted(index.atoms(FloorDiv, ModularIndexing), key=str):
            if division.args[0] == column and division.args[1].is_number:
                yield division.args[1]
