"""The one record into which every form of a scatter is read."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph.nodes import context_of
from ..graph.shapes import is_empty, memory_order

Fetch = Literal["ranks", "replay"]  # what `fetch_add` wants in place of the totals
SizePairs = tuple[tuple[Any, Any], ...]


class Index(NamedTuple):
    """An index tensor. Its axes line up with those of the iteration space that end at `end`."""

    node: Node
    axis: int  # of the output
    end: int
    identity: Hashable  # It is equal for tensors that are known to hold the same values.


@dataclass(frozen=True)
class ScatterSite:
    """A scatter node. It has one value at each point of its iteration space.

    Each axis of the output is either indexed or follows an axis of that space. A following axis
    along which no index varies is a column axis. All other axes of the output make up the *row*,
    and all other axes of the iteration space make up the *entry*.

    Later passes may erase the operands' nodes. So a lowering only looks up their IR, and all
    that it must know about the graph is read beforehand into this record.
    """

    node: Node
    output: torch.Tensor  # the fake tensor of the totals
    iteration_shape: tuple[Any, ...]
    indices: tuple[Index, ...]
    follows: Mapping[int, int]
    column_axes: frozenset[int]
    base: Node | None = None  # what the values are combined with; for a bag, zeros
    source: Any = None  # a number, or a tensor that lines up with the space's last axes
    alpha: Any = 1  # It scales the source.
    bag: Mapping[str, Any] | None = None  # The source follows from these `embedding_bag` arguments.
    combiner: str = "sum"  # "sum", "mean", "amax" or "amin"
    include_self: bool = True
    wraps: bool = False  # A negative index counts from the end.
    clamps: bool = False  # A negative index names the first row, and its value is zero.
    fetches: Fetch | None = None
    sums_in_stages: bool = False  # Eager does, so one long chain of atomics would be less accurate.
    is_uniform: bool = False  # Every entry has the same finite value.
    is_sorted: bool = False  # The graph shows that the entries' rows never fall.
    gathers: bool = False  # The source gathers each row of a table several times.
    streams: int = 0  # The source reads so many stored tensors that are as large as itself.
    strided: int = 0  # In so many of its operands, the columns of an entry lie far apart.
    beside_reduction: bool = False  # A reduction reads one of those stored tensors too.
    has_consumer: bool = True  # Pointwise code reads the result, and could be fused.
    in_softmax: bool = False  # It shares one pass with the other scatters of an edge softmax.
    unchecked: SizePairs = ()  # These must be equal, but no guard says so.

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
    def batch_axes(self) -> dict[int, int]:
        """The row axes that follow an entry axis of their own size. No entry leaves its batch."""
        return {
            axis: followed
            for axis, followed in self.follows.items()
            if axis not in self.column_axes
            and statically_known_true(self.shape[axis] == self.iteration_shape[followed])
        }

    @property
    def row_count(self) -> Any:
        return math.prod(self.shape[axis] for axis in self.rows)

    @property
    def entry_count(self) -> Any:
        return math.prod(self.iteration_shape[axis] for axis in self.entry_axes)

    @property
    def column_count(self) -> Any:
        return math.prod(self.shape[axis] for axis in self.columns)

    @property
    def is_flat(self) -> bool:
        """Whether one vector of indices names the rows."""
        return len(self.rows) == len(self.entry_axes) == 1

    @property
    def is_empty(self) -> bool:
        return is_empty(self.iteration_shape)

    @property
    def destinations(self) -> Hashable:
        """It is equal for scatters that send each entry to the same row, and so share a sort.

        They may differ in `wraps`: if one refuses a negative index, the others never meet any.
        """
        indexed = {index.axis: index.identity for index in self.indices}
        entry_axes = self.entry_axes
        parts = [
            (str(self.shape[a]), indexed[a] if a in indexed else entry_axes.index(self.follows[a]))
            for a in self.rows
        ]
        return tuple(parts), tuple(str(self.iteration_shape[axis]) for axis in entry_axes)


def by_destinations(sites: Iterable[ScatterSite]) -> list[list[ScatterSite]]:
    """The groups that could share a sort."""
    groups = defaultdict(list)
    for site in sites:
        groups[site.destinations, context_of(site.node)].append(site)
    return list(groups.values())
