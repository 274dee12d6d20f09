"""The one form to which every spelling of a scatter is brought."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from ..graph.shapes import is_empty, memory_order, numel_hint
from ..inductor.retarget import Lowered

Combiner = Literal["sum", "mean", "amax", "amin"]
Fetch = Literal["ranks", "replay"]  # what `fetch_add` wants in place of the totals


@dataclass(frozen=True)
class ScatterProblem:
    """All that a plan needs. Sizes are those of this compilation, and may change later."""

    rows: int
    entries: int
    width: int
    dtype: torch.dtype
    combiner: Combiner = "sum"
    include_self: bool = True
    rows_contiguous: bool = True  # the columns of a row are neighbours in the output's memory
    fixed_output: bool = True  # `rows` and `width` cannot change
    fixed_entries: bool = True
    counts: bool = False  # every entry has the same finite value
    fetches: Fetch | None = None
    sums_in_stages: bool = False  # eager does, so one long chain of atomics would be less accurate


class Index(NamedTuple):
    """An index tensor. Its axes line up with those of the iteration_shape that end at `end`."""

    axis: int  # of the output
    end: int
    identity: Hashable  # equal for tensors that are known to hold the same values


class Tensors(NamedTuple):
    base: Any
    indices: list[Any]
    source: Any  # lines up with the iteration_shape's last axes


@dataclass(frozen=True)
class ScatterSite:
    """A scatter node. It has one value at each point of its iteration space.

    Each axis of the output is either indexed or follows an axis of that space. A following axis
    along which no index varies is a column axis. All other axes fold into the row, and all other
    axes of the iteration space into the entry.
    """

    node: Node
    output: torch.Tensor  # the fake tensor of the totals
    iteration_shape: tuple[Any, ...]
    indices: tuple[Index, ...]
    follows: Mapping[int, int]
    column_axes: frozenset[int]
    tensors: Callable[[Lowered], Tensors]
    base: Node | None  # what an in-place update would overwrite
    combiner: Combiner = "sum"
    include_self: bool = True
    wraps: bool = False  # a negative index counts from the end
    counts: bool = False
    fetches: Fetch | None = None
    sums_in_stages: bool = False

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.output.shape) or (1,)

    @cached_property
    def order(self) -> tuple[int, ...]:
        return memory_order(self.output) or (0,)

    @property
    def rows(self) -> list[int]:
        return [axis for axis in self.order if axis not in self.column_axes]

    @property
    def columns(self) -> list[int]:
        return [axis for axis in self.order if axis in self.column_axes]

    @property
    def entry_axes(self) -> list[int]:
        along_columns = {self.follows[axis] for axis in self.column_axes}
        return [axis for axis in range(len(self.iteration_shape)) if axis not in along_columns]

    @property
    def is_empty(self) -> bool:
        return is_empty(self.iteration_shape)

    @property
    def destinations(self) -> Hashable:
        """Equal for scatters that send each entry to the same row, and so can share an ordering."""
        indexed = {index.axis: index.identity for index in self.indices}
        entry_axes = self.entry_axes
        parts = [
            (str(self.shape[a]), indexed[a] if a in indexed else entry_axes.index(self.follows[a]))
            for a in self.rows
        ]
        return (
            tuple(parts),
            tuple(str(self.iteration_shape[axis]) for axis in entry_axes),
            self.wraps,
        )

    @cached_property
    def problem(self) -> ScatterProblem:
        long_axes = [axis for axis in self.order if str(self.shape[axis]) != "1"]
        are_columns = [axis in self.column_axes for axis in long_axes]
        return ScatterProblem(
            rows=numel_hint(self.shape[axis] for axis in self.rows),
            entries=numel_hint(self.iteration_shape[axis] for axis in self.entry_axes),
            width=numel_hint(self.shape[axis] for axis in self.columns),
            dtype=self.output.dtype,
            combiner=self.combiner,
            include_self=self.include_self,
            rows_contiguous=are_columns == sorted(are_columns),
            fixed_output=all(isinstance(size, int) for size in self.shape),
            fixed_entries=all(isinstance(size, int) for size in self.iteration_shape),
            counts=self.counts,
            fetches=self.fetches,
            sums_in_stages=self.sums_in_stages,
        )
