"""The zeroed counters of a graph's sorts and sums. They share a buffer, and so one launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...graph.nodes import context_of
from ...hardware.targets import SECTOR_BYTES
from ...hardware.tiles import ceil_pow2
from ...inductor.buffers import filled
from ...inductor.sizes import Expr, ceil_div, product, size_hint
from ...sites.scatter import ScatterSite
from .layout import LINE, most_pieces
from .plan import CountingSort, LongRadixSort, SortPlan

PHASE_COUNTERS = 4 * LINE  # Those of `_phases.jinja` come first.


class Counters(NamedTuple):
    """One ordering's part of a workspace."""

    tensor: ir.TensorBox
    at_phases: Expr
    at_arrivals: Expr


class Workspace:
    """Parts are reserved while sites are claimed, and laid out when the first is lowered."""

    def __init__(self, dtype: torch.dtype, device: torch.device, is_filled: bool) -> None:
        self.dtype, self.device, self.is_filled = dtype, device, is_filled
        self._parts: list[tuple[Any, Sequence[ScatterSite]]] = []
        # Inductor lowers a graph twice for the C++ wrapper.
        self._lowered: WeakKeyDictionary[Any, list[Counters]] = WeakKeyDictionary()

    def add(self, of_sort: Any, sums: Sequence[ScatterSite]) -> Callable[[], Counters]:
        number = len(self._parts)
        self._parts.append((of_sort, sums))
        return lambda: self._counters()[number]

    def _counters(self) -> list[Counters]:
        if V.graph not in self._lowered:
            starts, end = [], sympy.S.Zero
            for of_sort, sums in self._parts:
                at_arrivals = end + _whole_lines(*ir.convert_shape_to_inductor([of_sort]))
                starts.append((end, at_arrivals))
                end = at_arrivals + _whole_lines(sympy.Max(0, *map(_arrivals, sums)))
            if self.is_filled:
                tensor = filled(0, end + 1, self.dtype, self.device)
            else:
                tensor = lowering.empty_strided(
                    [end + 1], [1], dtype=self.dtype, device=self.device
                )
            self._lowered[V.graph] = [Counters(tensor, *start) for start in starts]
        return self._lowered[V.graph]


def reserve(
    workspaces: dict[Any, Workspace],
    plan: SortPlan | None,
    geometry: ScatterSite,
    sums: Sequence[ScatterSite],
    dtype: torch.dtype,
) -> Callable[[], Counters]:
    """Room for a sort, if there is one, and for the sums over it."""
    device, zeroes_itself = geometry.output.device, isinstance(plan, LongRadixSort)
    workspace = Workspace(dtype, device, is_filled=not zeroes_itself)
    # A size that depends on data is not yet known where an earlier sort runs.
    sizes = [(*site.shape, *site.iteration_shape) for site in (geometry, *sums)]
    if not zeroes_itself and not any(map(free_unbacked_symbols, sizes)):
        workspace = workspaces.setdefault((context_of(geometry.node), dtype, device), workspace)
    replicas = plan.replicas if isinstance(plan, CountingSort) else 0
    return workspace.add(PHASE_COUNTERS + replicas * geometry.row_count if plan else 0, sums)


def _whole_lines(count: Expr) -> Expr:
    return ceil_div(count, LINE) * LINE


def _arrivals(site: ScatterSite) -> Expr:
    """One for each piece and block of columns. No tile is narrower than a sector, or its head.

    Heads are cut at the last axis of the columns at the latest.
    """
    (pieces,) = ir.convert_shape_to_inductor([most_pieces(site.entry_count)])
    extents = ir.convert_shape_to_inductor([site.shape[axis] for axis in site.columns])
    *heads, width = [size for size in extents if size != 1] or [1]
    columns = min(ceil_pow2(size_hint(width)), SECTOR_BYTES // site.output.dtype.itemsize)
    return pieces * product(heads) * ceil_div(width, columns)
