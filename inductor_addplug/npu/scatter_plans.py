"""The launches of a scatter: atomics, or sums over sorted entries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .accesses import Access, Block, Layout, dense, resolve
from .nest import arrange
from .plan import Planner

_SPAN = 256  # the entries of a hub that one item sums ahead


class ScatterPlanner(Planner):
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
        stored = [(name, access.dtype) for name, access in after.stores]
        is_final = stored == [("state0", job.states[0])]
        if not after.stores:  # an update in place
            totals = Access("totals", job.states[0], self.paces)
        elif is_final:
            totals, self.plan.zeroed = after.stores[0][1], after.stores[0][1].tensor
        else:
            totals = self.workspace("totals", job.states[0], self.extents, self.axes)
            self.plan.zeroed = "totals"
        destination = replace(self._destination(totals.strides), tensor=totals.tensor)
        blocks = [before, Block(stores=[("", destination)])]
        # Entries whose index does not vary may still share a row, so no two are in one tile.
        nest = arrange(
            job.chip, self.extents, [*job.walked, *self._columns()], blocks, scalar=job.walked
        )
        self.launch("row_atomics", nest, before=before, destination=destination)
        if after.stores and not is_final:
            self.pointwise(replace(after, loads=[("state0", totals), *after.loads]))

    def segments(self) -> None:
        job, before, after = self.job, self.block(self.job.before), self.block(self.job.after)
        columns = self._columns()
        rows = [axis for axis in self.axes if axis not in columns]
        row_number = Access(None, torch.int64, dense(self.extents, rows))
        self.plan.sorted_by = self._destination(row_number.strides)
        self.plan.row_count = math.prod(self.sizes(rows))
        context: dict[str, Any] = {"before": before, "after": after, "row_number": row_number}
        helpers = [row_number]
        if job.template == "segment_sums":
            helpers.append(spans := self._span_totals(before, columns))
            context |= {"span": _SPAN, "spans": spans, "span_size": math.prod(self.sizes(columns))}
        blocks = [before, after, Block(loads=[("", helper) for helper in helpers])]
        nest = arrange(
            job.chip, self.extents, self.axes, blocks, walked=job.walked, scalar=rows, states=1
        )
        self.launch(job.template, nest, **context)

    def _span_totals(self, before: Block, columns: Sequence[int]) -> Access:
        job, axis = self.job, len(self.extents)
        count = math.prod(self.sizes(job.walked)) // _SPAN
        extents, axes = [*self.extents, max(count, 1)], [axis, *columns]
        spans = self.workspace("spans", job.states[0], extents, axes)
        number, after = Access(None, torch.int64, {axis: 1}), Block(stores=[("state0", spans)])
        blocks = [before, after, Block(loads=[("", number)])]
        if count:
            nest = arrange(
                job.chip, extents, axes, blocks, walked=job.walked, scalar=[axis], states=1
            )
            self.launch(
                "span_totals", nest, before=before, after=after, span=_SPAN, span_number=number
            )
        return spans
