"""Operands, once their sizes and strides are known: where each is at any point of the loops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .spec import IndexedDim, Operand, Stage, axis_of


class Layout(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]


class IndirectAccess(NamedTuple):
    indexed_dim: IndexedDim
    indices: "Access"
    size: int
    stride: int


@dataclass(frozen=True)
class Access:
    tensor: str | None
    dtype: torch.dtype
    strides: Mapping[int, int] = field(default_factory=dict)  # by the axis of the loops
    start: int = 0
    indirect: Sequence[IndirectAccess] = ()
    repeats_along: int | None = None

    def stride(self, axis: int) -> int:
        return self.strides.get(axis, 0)

    def with_indices(self) -> Iterator["Access"]:
        yield self
        yield from (lookup.indices for lookup in self.indirect)

    def moved(self, axis: int, by: int, strides: Mapping[int, int]) -> "Access":
        """In loops that begin `by` further along `axis`, and have axes that step along it."""
        step = self.stride(axis)
        return replace(
            self,
            start=self.start + by * step,
            strides={**self.strides, **{new: steps * step for new, steps in strides.items()}},
            indirect=[
                lookup._replace(indices=lookup.indices.moved(axis, by, strides))
                for lookup in self.indirect
            ],
        )


Named = Sequence[tuple[str, Access]]


@dataclass(frozen=True)
class Block:
    """A stage whose operands are resolved."""

    loads: Named = ()
    lines: Sequence[str] = ()
    results: Sequence[str] = ()
    stores: Named = ()
    scratch_bytes: int = 0

    @property
    def accesses(self) -> list[Access]:
        return [access for _, access in (*self.stores, *self.loads)]

    def moved(self, axis: int, by: int, strides: Mapping[int, int]) -> "Block":
        def move(named: Named) -> Named:
            return [(name, access.moved(axis, by, strides)) for name, access in named]

        return replace(self, loads=move(self.loads), stores=move(self.stores))

    def mirrored(self, axis: int, extent: int) -> "Block":
        return self.moved(axis, extent - 1, {axis: -1})


def resolve(operand: Operand, extents: Sequence[int], layouts: Mapping[str, Layout]) -> Access:
    if operand.tensor is None:
        layout = Layout([1 if at is None else extents[axis_of(at)] for at in operand.dim_map], [1])
    else:
        layout = layouts[operand.tensor]
    strides, start = {}, 0
    for at, size, stride in zip(operand.dim_map, *layout, strict=False):
        if at is not None and size != 1:
            strides[axis_of(at)] = stride if at >= 0 else -stride
            start += 0 if at >= 0 else (size - 1) * stride
    indirect = [
        IndirectAccess(
            pick, resolve(pick.index, extents, layouts), *(own[pick.dim] for own in layout)
        )
        for pick in operand.indexed_dims
    ]
    repeats_along = operand.dim_map[-1] if operand.repeats and layout.strides[-1] else None
    return Access(operand.tensor, operand.dtype, strides, start, indirect, repeats_along)


def resolve_stage(stage: Stage, extents: Sequence[int], layouts: Mapping[str, Layout]) -> Block:
    loads, stores = (
        [(name, resolve(operand, extents, layouts)) for name, operand in named]
        for named in (stage.loads, stage.stores)
    )
    return Block(loads, stage.lines, stage.results, stores, stage.scratch_bytes)


def dense(extents: Sequence[int], order: Sequence[int]) -> dict[int, int]:
    """The strides of a packed tensor over these axes, which are listed from the slowest."""
    strides, step = {}, 1
    for axis in reversed(order):
        strides[axis], step = step, step * extents[axis]
    return strides
