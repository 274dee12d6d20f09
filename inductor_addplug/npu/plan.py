"""From a job and its sizes to launches: a pure function, which needs no device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .accesses import Access, Block, Jump, Layout, dense, resolve_stage
from .job import Job, Stage
from .nest import Nest, arrange
from .rendering import Launch, render

_INT32_REACH = 2**30  # leaves room for the last tile's overhang


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    workspaces: dict[str, tuple[int, torch.dtype]] = field(default_factory=dict)
    zeroed: str | None = None
    checks: list[Jump] = field(default_factory=list)  # the flag holds a place here, from 1
    sorted_by: Access | None = None  # the number of each entry's row, if entries must be sorted
    row_count: int = 0


def out_of_bounds(jump: Jump) -> IndexError:
    return IndexError(f"{jump.pick.op}: index out of bounds for a dimension of size {jump.size}")


class Planner:
    def __init__(self, job: Job, extents: Sequence[int], layouts: Mapping[str, Layout]) -> None:
        self.job, self.extents, self.layouts, self.plan = job, extents, dict(layouts), Plan()
        reaches = (sum(map(math.prod, zip(*layout, strict=True))) for layout in layouts.values())
        self.is_wide = max(math.prod(self.sizes(job.walked)), 0, *reaches) > _INT32_REACH
        # The axes that are not walked, from the slowest in the memory that is written.
        self.axes = [axis for axis in range(len(extents)) if axis not in job.walked]
        stores = self.block(job.after).stores
        self.paces = stores[0][1].strides if stores else dict(enumerate(layouts["totals"].strides))
        self.axes.sort(key=lambda axis: -abs(self.paces.get(axis, math.inf)))

    def sizes(self, axes: Sequence[int]) -> list[int]:
        return [self.extents[axis] for axis in axes]

    def block(self, stage: Stage) -> Block:
        return resolve_stage(stage, self.extents, self.layouts)

    def launch(self, template: str, nest: Nest, items: int | None = None, **context: Any) -> None:
        if nest.items:
            is_wide = self.is_wide or nest.items > _INT32_REACH
            context |= {"states": self.job.states, "items": items}
            cores = self.job.chip.cores
            self.plan.launches.append(
                render(template, nest, cores, self.plan.checks, is_wide, **context)
            )
        for jump in self.plan.checks:
            if jump.size == 0:  # no address could stand in for a bad one
                raise out_of_bounds(jump)

    def workspace(
        self, name: str, dtype: torch.dtype, extents: Sequence[int], order: Sequence[int]
    ) -> Access:
        size = math.prod(extents[axis] for axis in order)
        self.plan.workspaces[name] = size, dtype
        self.is_wide |= size > _INT32_REACH
        return Access(name, dtype, dense(extents, order))

    def pointwise(self, block: Block) -> None:
        nest = arrange(self.job.chip, self.extents, self.axes, [block])
        self.launch("add_tiles", nest, after=block)

    def add(self) -> None:
        self.pointwise(self.block(self.job.after))
