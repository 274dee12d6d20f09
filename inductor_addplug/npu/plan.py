"""From a spec and its sizes to launches: a pure function, which needs no device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .accesses import Access, Block, IndirectAccess, Layout, dense, resolve_stage
from .loop_nest import LoopNest, arrange
from .rendering import KernelCall, render
from .spec import KernelSpec, Stage

_INT32_REACH = 2**30  # leaves room for the last tile's overhang


@dataclass
class Plan:
    launches: list[KernelCall] = field(default_factory=list)
    workspaces: dict[str, tuple[int, torch.dtype]] = field(default_factory=dict)
    zeroed: str | None = None
    # The error flag holds a position in this list, from 1.
    checks: list[IndirectAccess] = field(default_factory=list)
    sorted_by: Access | None = None  # the number of each entry's row, if entries must be sorted
    row_count: int = 0


def out_of_bounds(lookup: IndirectAccess) -> IndexError:
    return IndexError(
        f"{lookup.indexed_dim.op}: index out of bounds for a dimension of size {lookup.size}"
    )


class Planner:
    def __init__(
        self, spec: KernelSpec, extents: Sequence[int], layouts: Mapping[str, Layout]
    ) -> None:
        self.spec, self.extents, self.layouts, self.plan = spec, extents, dict(layouts), Plan()
        reaches = (sum(map(math.prod, zip(*layout, strict=True))) for layout in layouts.values())
        self.is_wide = max(math.prod(self.sizes(spec.walked)), 0, *reaches) > _INT32_REACH
        # The axes that are not walked, from the slowest in the memory that is written.
        self.axes = [axis for axis in range(len(extents)) if axis not in spec.walked]
        stores = self.block(spec.after).stores
        self.output_strides = (
            stores[0][1].strides if stores else dict(enumerate(layouts["totals"].strides))
        )
        self.axes.sort(key=lambda axis: -abs(self.output_strides.get(axis, math.inf)))

    def sizes(self, axes: Sequence[int]) -> list[int]:
        return [self.extents[axis] for axis in axes]

    def block(self, stage: Stage) -> Block:
        return resolve_stage(stage, self.extents, self.layouts)

    def launch(
        self, template: str, nest: LoopNest, items: int | None = None, **context: Any
    ) -> None:
        if nest.items:
            is_wide = self.is_wide or nest.items > _INT32_REACH
            context |= {"states": self.spec.states, "items": items}
            cores = self.spec.chip.cores
            self.plan.launches.append(
                render(template, nest, cores, self.plan.checks, is_wide, **context)
            )
        for lookup in self.plan.checks:
            if lookup.size == 0:  # no address could stand in for a bad one
                raise out_of_bounds(lookup)

    def workspace(
        self, name: str, dtype: torch.dtype, extents: Sequence[int], order: Sequence[int]
    ) -> Access:
        size = math.prod(extents[axis] for axis in order)
        self.plan.workspaces[name] = size, dtype
        self.is_wide |= size > _INT32_REACH
        return Access(name, dtype, dense(extents, order))

    def pointwise(self, block: Block) -> None:
        nest = arrange(self.spec.chip, self.extents, self.axes, [block])
        self.launch("add_tiles", nest, after=block)

    def add(self) -> None:
        self.pointwise(self.block(self.spec.after))
