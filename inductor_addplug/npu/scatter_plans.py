"""The launches of a scatter: atomics, or sums over sorted entries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .accesses import Access, Block, Layout, dense, resolve
from .loop_nest import arrange
from .plan import Planner

_FAN_IN = 256  # the entries of a hub that one item sums ahead


class ScatterPlanner(Planner):
    def _columns(self) -> list[int]:
        """The axes of a scatter's output that its entries share."""
        assert self.spec.destination
        return [axis for axis in self.axes if axis in self.spec.destination.dim_map]

    def _destination(self, strides: Mapping[int, int]) -> Access:
        """Where each entry goes, in a tensor that has these strides along the output's axes."""
        assert self.spec.destination
        rank = len(self.axes)
        layout = Layout(self.extents[:rank], [strides.get(axis, 0) for axis in range(rank)])
        return resolve(self.spec.destination, self.extents, self.layouts | {"totals": layout})

    def atomics(self) -> None:
        spec, before, after = self.spec, self.block(self.spec.before), self.block(self.spec.after)
        stored = [(name, access.dtype) for name, access in after.stores]
        is_final = stored == [("state0", spec.states[0])]
        if not after.stores:  # The table is updated in place.
            totals = Access("totals", spec.states[0], self.output_strides)
        elif is_final:
            totals, self.plan.zeroed = after.stores[0][1], after.stores[0][1].tensor
        else:
            totals = self.workspace("totals", spec.states[0], self.extents, self.axes)
            self.plan.zeroed = "totals"
        destination = replace(self._destination(totals.strides), tensor=totals.tensor)
        blocks = [before, Block(stores=[("", destination)])]
        # Entries whose index does not vary may still share a row, so no two are in one tile.
        nest = arrange(
            spec.chip, self.extents, [*spec.walked, *self._columns()], blocks, scalar=spec.walked
        )
        self.launch("atomic_rows", nest, before=before, destination=destination)
        if after.stores and not is_final:
            self.pointwise(replace(after, loads=[("state0", totals), *after.loads]))

    def segments(self) -> None:
        spec, before, after = self.spec, self.block(self.spec.before), self.block(self.spec.after)
        columns = self._columns()
        rows = [axis for axis in self.axes if axis not in columns]
        row_number = Access(None, torch.int64, dense(self.extents, rows))
        self.plan.sorted_by = self._destination(row_number.strides)
        self.plan.row_count = math.prod(self.sizes(rows))
        context: dict[str, Any] = {"before": before, "after": after, "row_number": row_number}
        helpers = [row_number]
        if spec.template == "sorted_segments":
            helpers.append(partials := self._partial_sums(before, columns))
            context |= {
                "fan_in": _FAN_IN,
                "partials": partials,
                "partial_size": math.prod(self.sizes(columns)),
            }
        blocks = [before, after, Block(loads=[("", helper) for helper in helpers])]
        nest = arrange(
            spec.chip, self.extents, self.axes, blocks, walked=spec.walked, scalar=rows, states=1
        )
        self.launch(spec.template, nest, **context)

    def _partial_sums(self, before: Block, columns: Sequence[int]) -> Access:
        spec, axis = self.spec, len(self.extents)
        count = math.prod(self.sizes(spec.walked)) // _FAN_IN
        extents, axes = [*self.extents, max(count, 1)], [axis, *columns]
        partials = self.workspace("partials", spec.states[0], extents, axes)
        number, after = Access(None, torch.int64, {axis: 1}), Block(stores=[("state0", partials)])
        blocks = [before, after, Block(loads=[("", number)])]
        if count:
            nest = arrange(
                spec.chip, extents, axes, blocks, walked=spec.walked, scalar=[axis], states=1
            )
            self.launch(
                "partial_sums",
                nest,
                before=before,
                after=after,
                fan_in=_FAN_IN,
                partial_number=number,
            )
        return partials
