"""From a job and its sizes to launches: a pure function, which needs no device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .accesses import Access, Block, Jump, Layout, dense, resolve, resolve_stage
from .job import Job, Stage
from .nest import Nest, arrange, arrange_along, capacity
from .rendering import Launch, render

SPAN = 256
_NOTHING = Block()
_INT32_REACH = 2**30  # leaves room for the last tile's overhang
# Below these lengths, cutting a scan into chunks would cost more in launches than it saves.
_SHORTEST_CUT = {"scan_steps": 128, "sum_tiles": 4096}


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    workspaces: dict[str, tuple[int, torch.dtype]] = field(default_factory=dict)
    zeroed: str | None = None
    checks: list[Jump] = field(default_factory=list)  # the flag holds a place here, from 1
    sorted_by: Access | None = None  # the number of each entry's row, if entries must be sorted
    row_count: int = 0


def plan_job(job: Job, extents: Sequence[int], layouts: Mapping[str, Layout]) -> Plan:
    planner = _Planner(job, extents, layouts)
    if job.template == "add_tiles":
        planner.pointwise(planner.block(job.after))
    elif job.template == "row_atomics":
        planner.atomics()
    elif job.destination:
        planner.segments()
    else:
        planner.scan(extents, planner.block(job.before), planner.block(job.after))
    for jump in planner.plan.checks:
        if jump.size == 0:
            raise out_of_bounds(jump)
    return planner.plan


def out_of_bounds(jump: Jump) -> IndexError:
    return IndexError(f"{jump.pick.op}: index out of bounds for a dimension of size {jump.size}")


class _Planner:
    def __init__(self, job: Job, extents: Sequence[int], layouts: Mapping[str, Layout]) -> None:
        self.job, self.extents, self.layouts, self.plan = job, extents, dict(layouts), Plan()
        reaches = (sum(map(math.prod, zip(*layout, strict=True))) for layout in layouts.values())
        self.is_wide = max(math.prod(self._sizes(job.walked)), 0, *reaches) > _INT32_REACH
        # The axes that are not walked, from the slowest in the memory that is written.
        self.axes = [axis for axis in range(len(extents)) if axis not in job.walked]
        stores = self.block(job.after).stores
        paces = stores[0][1].strides if stores else dict(enumerate(layouts["totals"].strides))
        self.axes.sort(key=lambda axis: -abs(paces.get(axis, math.inf)))
        self.is_along = any(abs(paces.get(axis, 0)) == 1 for axis in job.walked)

    def _sizes(self, axes: Sequence[int]) -> list[int]:
        return [self.extents[axis] for axis in axes]

    def block(self, stage: Stage) -> Block:
        return resolve_stage(stage, self.extents, self.layouts)

    def _launch(self, template: str, nest: Nest, items: int | None = None, **context: Any) -> None:
        if nest.items:
            is_wide = self.is_wide or nest.items > _INT32_REACH
            context |= {"states": self.job.states, "items": items}
            cores = self.job.chip.cores
            self.plan.launches.append(
                render(template, nest, cores, self.plan.checks, is_wide, **context)
            )

    def _workspace(
        self, name: str, dtype: torch.dtype, extents: Sequence[int], order: Sequence[int]
    ) -> Access:
        size = math.prod(extents[axis] for axis in order)
        self.plan.workspaces[name] = size, dtype
        self.is_wide |= size > _INT32_REACH
        return Access(name, dtype, dense(extents, order))

    def pointwise(self, block: Block) -> None:
        nest = arrange(self.job.chip, self.extents, self.axes, [block])
        self._launch("add_tiles", nest, after=block)

    def _columns(self) -> list[int]:
        """The axes of a scatter's output that its entries share."""
        assert self.job.destination
        return [axis for axis in self.axes if axis in self.job.destination.place]

    def _destination(self, strides: Mapping[int, int]) -> Access:
        """Where each entry goes, in a tensor that has these strides along the output's axes."""
        assert self.job.destination
        rank = len(self.axes)
        layout = Layout(self.extents[:rank], [strides.get(axis, 0) for axis in range(rank)])
        return resolve(self.job.destination, self.extents, self.layouts | {"totals": layout})

    def atomics(self) -> None:
        job, before, after = self.job, self.block(self.job.before), self.block(self.job.after)
        is_final = not after.lines and [(n, a.dtype) for n, a in after.stores] == [
            ("state0", job.states[0])
        ]
        if not after.stores:
            totals = Access(
                "totals", job.states[0], dict(enumerate(self.layouts["totals"].strides))
            )
        elif is_final:
            totals, self.plan.zeroed = after.stores[0][1], after.stores[0][1].tensor
        else:
            totals = self._workspace("totals", job.states[0], self.extents, self.axes)
            self.plan.zeroed = "totals"
        destination = replace(self._destination(totals.strides), tensor=totals.tensor)
        blocks = [before, Block(stores=[("", destination)])]
        # Entries whose index does not vary may still share a row, so no two are in one tile.
        nest = arrange(
            job.chip, self.extents, [*job.walked, *self._columns()], blocks, scalar=job.walked
        )
        self._launch("row_atomics", nest, before=before, destination=destination)
        if after.stores and not is_final:
            self.pointwise(replace(after, loads=[("state0", totals), *after.loads]))

    def segments(self) -> None:
        job, before, after = self.job, self.block(self.job.before), self.block(self.job.after)
        columns = self._columns()
        rows = [axis for axis in self.axes if axis not in columns]
        row_number = Access(None, torch.int64, dense(self.extents, rows))
        self.plan.sorted_by = self._destination(row_number.strides)
        self.plan.row_count = math.prod(self._sizes(rows))
        context: dict[str, Any] = {"before": before, "after": after, "row_number": row_number}
        helpers = [row_number]
        if job.template == "segment_sums":
            helpers.append(spans := self._span_totals(before, columns))
            context |= {"span": SPAN, "spans": spans, "span_size": math.prod(self._sizes(columns))}
        blocks = [before, after, Block(loads=[("", helper) for helper in helpers])]
        nest = arrange(
            job.chip, self.extents, self.axes, blocks, walked=job.walked, scalar=rows, states=1
        )
        self._launch(job.template, nest, **context)

    def _span_totals(self, before: Block, columns: Sequence[int]) -> Access:
        job, axis = self.job, len(self.extents)
        count = math.prod(self._sizes(job.walked)) // SPAN
        extents, axes = [*self.extents, max(count, 1)], [axis, *columns]
        spans = self._workspace("spans", job.states[0], extents, axes)
        number, after = Access(None, torch.int64, {axis: 1}), Block(stores=[("state0", spans)])
        blocks = [before, after, Block(loads=[("", number)])]
        if count:
            nest = arrange(
                job.chip, extents, axes, blocks, walked=job.walked, scalar=[axis], states=1
            )
            self._launch(
                "span_totals", nest, before=before, after=after, span=SPAN, span_number=number
            )
        return spans

    def scan(self, extents: Sequence[int], before: Block, after: Block) -> None:
        """Few, long lanes are cut into chunks, which then serve as further lanes.

        The head, which takes what is left over, runs first. Its last state and each chunk's total
        are scanned, and each chunk goes on from the state before it. The order is always the same.
        """
        job, (axis,) = self.job, self.job.walked
        length, lanes = extents[axis], math.prod(extents[lane] for lane in self.axes)
        at_once = 16 if job.template == "sum_tiles" else capacity(job.chip, [before, after], 1)
        wanted = job.chip.cores * at_once // max(lanes, 1)
        if wanted < 4 or length < _SHORTEST_CUT[job.template] or not lanes:
            return self._walk(extents, self.axes, before, after)

        steps = 32 * -(-max(length // wanted, math.isqrt(length)) // 32)
        chunks, chunk_axis = (length - 1) // steps, len(extents)
        head = length - chunks * steps

        def resized(size: int, *more: int) -> list[int]:
            return [*extents[:axis], size, *extents[axis + 1 :], *more]

        # A tile's lanes are neighbours in these workspaces, where the scanned tensor's are.
        order = [*self.axes, axis] if self.is_along else [axis, *self.axes]
        totals, carried = (
            [
                (
                    f"state{number}",
                    self._workspace(f"{name}{number}_{length}", dtype, resized(chunks + 1), order),
                )
                for number, dtype in enumerate(job.states)
            ]
            for name in ("chunk_totals", "chunk_states")
        )

        def by_chunk(block: Block, first: int) -> Block:
            return block.moved(axis, first, {chunk_axis: 1, axis: 0})

        body = resized(steps, chunks)
        body_before, body_after = (
            b.moved(axis, head, {chunk_axis: steps}) for b in (before, after)
        )
        body_axes = [*self.axes, chunk_axis] if self.is_along else [chunk_axis, *self.axes]
        last = Block(stores=totals)
        self._walk(resized(head), self.axes, before, after, last=by_chunk(last, 0))
        self._walk(body, body_axes, body_before, _NOTHING, last=by_chunk(last, 1))
        names = [f"total{number}" for number in range(len(totals))]
        loads = [(name, access) for name, (_, access) in zip(names, totals, strict=True)]
        self.scan(resized(chunks + 1), Block(loads=loads, results=names), Block(stores=carried))
        return self._walk(
            body, body_axes, body_before, body_after, by_chunk(Block(loads=carried), 0)
        )

    def _walk(
        self,
        extents: Sequence[int],
        axes: Sequence[int],
        before: Block,
        after: Block,
        carried: Block = _NOTHING,
        last: Block = _NOTHING,
    ) -> None:
        job, (axis,) = self.job, self.job.walked
        if not extents[axis]:
            return
        ends: dict[str, Any] = {"carried": carried, "last": last}
        if job.template == "sum_tiles":
            backwards = any(a.stride(axis) < 0 for a in (*before.accesses, *after.accesses))
            start, pace = (extents[axis] - 1, -1) if backwards else (0, 1)
            blocks = [block.moved(axis, start, {axis: pace}) for block in (before, after)]
            lanes = [*carried.accesses, *last.accesses]
            if nest := arrange_along(job.chip, extents, axes, blocks, axis, lanes):
                given = {"before": blocks[0], "after": blocks[1], "backwards": backwards}
                return self._launch(
                    "sum_tiles", nest, nest.items // nest.column_tiles, **given, **ends
                )
        join = self.block(job.join)
        blocks = [before, after, join, carried, last]
        nest = arrange(job.chip, extents, axes, blocks, walked=[axis], states=len(job.states))
        return self._launch("scan_steps", nest, before=before, after=after, join=join, **ends)
