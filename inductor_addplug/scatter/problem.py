"""A scatter as its plan sees it: a few numbers, and no graph."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..graph.nodes import accumulator_type
from ..graph.shapes import is_one, numel_hint
from ..hardware.targets import SECTOR_BYTES, Gpu
from ..sites.scatter import Fetch, ScatterSite


@dataclass(frozen=True)
class ScatterProblem:
    """All that a plan needs. Sizes are those of this compilation, and may change later."""

    rows: int
    entries: int
    width: int
    dtype: torch.dtype
    combiner: str = "sum"
    include_self: bool = True
    rows_contiguous: bool = True  # The columns of a row are neighbours in the output's memory.
    fixed_rows: bool = True
    known_rows: bool = True  # Otherwise their number depends on data, and `rows` is a guess.
    fixed_width: bool = True
    fixed_entries: bool = True
    counts: bool = False  # Every entry has the same finite value.
    fetches: Fetch | None = None
    sums_in_stages: bool = False
    is_sorted: bool = False
    gathers: bool = False  # The messages come from a table that is smaller than they are.
    streams: int = 0  # stored tensors of the messages' size, from which they are computed
    strided: int = 0  # operands whose columns lie far apart, though those of the output do not
    beside_reduction: bool = False  # Stock could run it in one kernel with a reduction.
    has_consumer: bool = True
    in_softmax: bool = False
    batches: int = 1  # Rows and entries fall into so many equal parts that have nothing in common.

    @property
    def fixed_output(self) -> bool:
        return self.fixed_rows and self.fixed_width

    @property
    def is_fixed(self) -> bool:
        return self.fixed_output and self.fixed_entries

    @property
    def cells(self) -> int:
        return self.rows * self.width

    @property
    def batch_entries(self) -> int:
        return self.entries // self.batches

    @property
    def sectors(self) -> int:
        """Of one row of accumulators."""
        return -(-self.width * accumulator_type(self.dtype).itemsize // SECTOR_BYTES)

    @property
    def only_counts(self) -> bool:
        return self.counts and self.combiner == "sum" and self.dtype != torch.bool

    def useful_replicas(self, gpu: Gpu) -> int:
        return self.entries // (gpu.costs.entries_per_replica_row * self.rows)

    @property
    def may_use_atomics(self) -> bool:
        """Whether the hardware can combine each value into memory. Otherwise entries are sorted."""
        is_plain = not (self.fetches or self.in_softmax or self.sums_in_stages)
        return is_plain and self.combiner in ("sum", "mean", "amax", "amin")

    @property
    def is_plain_sum(self) -> bool:
        return self.combiner == "sum" and self.include_self

    @property
    def adds_directly(self) -> bool:
        """Whether atomics on the result itself are as exact as those on accumulators."""
        return self.is_plain_sum and self.dtype == accumulator_type(self.dtype)

    @property
    def compares_directly(self) -> bool:
        is_extreme = self.combiner in ("amax", "amin") and self.include_self
        return is_extreme and self.dtype == accumulator_type(self.dtype)


@dataclass(frozen=True)
class Region:
    """Bounds on the sizes of a scatter, all of which must hold."""

    fewest_entries: int | None = None
    most_entries: int | None = None
    most_width: int | None = None
    most_cells: int | None = None
    most_cells_per_entry: int | None = None
    fewest_rows_per_entry: Fraction | None = None

    def orders(self, rows: Any, entries: Any, width: Any) -> list[tuple[Any, Any]]:
        """Pairs in which the first is at least the second. The sizes may be symbolic."""
        pairs = [(entries, self.fewest_entries), (self.most_entries, entries)]
        pairs += [(self.most_width, width), (self.most_cells, rows * width)]
        if self.most_cells_per_entry:
            pairs.append((self.most_cells_per_entry * entries, rows * width))
        if ratio := self.fewest_rows_per_entry:
            pairs.append((rows * ratio.denominator, entries * ratio.numerator))
        return [pair for pair in pairs if None not in pair]

    def holds(self, problem: ScatterProblem) -> bool:
        return all(a >= b for a, b in self.orders(problem.rows, problem.entries, problem.width))


def problem_of(site: ScatterSite) -> ScatterProblem:
    are_columns = [axis in site.column_axes for axis in site.order if not is_one(site.shape[axis])]
    rows_contiguous = are_columns == sorted(are_columns)
    return ScatterProblem(
        rows=numel_hint(site.shape[axis] for axis in site.rows),
        entries=numel_hint(site.iteration_shape[axis] for axis in site.entry_axes),
        width=numel_hint(site.shape[axis] for axis in site.columns),
        dtype=site.output.dtype,
        combiner=site.combiner,
        include_self=site.include_self,
        rows_contiguous=rows_contiguous,
        fixed_rows=all(isinstance(site.shape[axis], int) for axis in site.rows),
        known_rows=not free_unbacked_symbols(site.row_count),
        fixed_width=all(isinstance(site.shape[axis], int) for axis in site.columns),
        fixed_entries=all(isinstance(site.iteration_shape[axis], int) for axis in site.entry_axes),
        counts=site.is_uniform,
        fetches=site.fetches,
        sums_in_stages=site.sums_in_stages,
        is_sorted=site.is_sorted,
        gathers=site.gathers,
        streams=site.streams,
        strided=site.strided if rows_contiguous else 0,
        beside_reduction=site.beside_reduction,
        has_consumer=site.has_consumer,
        in_softmax=site.in_softmax,
        batches=max(numel_hint(site.shape[axis] for axis in site.batch_axes), 1),
    )
