"""The launches of a scan: one, or where lanes are too few to fill the chip, four or more."""

import math
from collections.abc import Sequence
from typing import Any

from .accesses import Block
from .loop_nest import arrange, arrange_along, capacity
from .plan import Planner

_NOTHING = Block()
# Below these lengths, cutting a scan into chunks would cost more in launches than it saves.
_SHORTEST_CUT = {"scan_steps": 128, "sum_tiles": 4096}


class ScanPlanner(Planner):
    def scan(self) -> None:
        self._scan(self.extents, self.block(self.spec.before), self.block(self.spec.after))

    def _scan(self, extents: Sequence[int], before: Block, after: Block) -> None:
        spec, (axis,) = self.spec, self.spec.walked
        length, lanes = extents[axis], math.prod(extents[lane] for lane in self.axes)
        at_once = 16 if spec.template == "sum_tiles" else capacity(spec.chip, [before, after], 1)
        wanted = spec.chip.cores * at_once // lanes if lanes else 0
        if wanted < 4 or length < _SHORTEST_CUT[spec.template]:
            self._walk(extents, self.axes, before, after)
        else:
            steps = max(length // wanted, math.isqrt(length))
            self._scan_in_chunks(extents, before, after, steps + -steps % 32)

    def _scan_in_chunks(
        self, extents: Sequence[int], before: Block, after: Block, steps: int
    ) -> None:
        """Chunks of so many steps serve as further lanes.

        The head, which takes what is left over, runs first. Its last state and each chunk's total
        are scanned, and each chunk goes on from the state before it. The order is always the same.
        """
        (axis,), chunk_axis = self.spec.walked, len(extents)
        chunks = (extents[axis] - 1) // steps
        head, step = extents[axis] - chunks * steps, self.output_strides[axis]

        def resized(size: int, *more: int) -> list[int]:
            return [*extents[:axis], size, *extents[axis + 1 :], *more]

        def in_order(steps_axis: int) -> list[int]:
            return [*self.axes, steps_axis] if abs(step) == 1 else [steps_axis, *self.axes]

        def states(name: str) -> Block:
            """They lie as the result does, in order and direction, so that both can be tiled."""
            shape, stores = resized(chunks + 1), []
            for number, dtype in enumerate(self.spec.states):
                unique = f"{name}{number}_{len(self.plan.workspaces)}"
                stores.append(
                    (f"state{number}", self.workspace(unique, dtype, shape, in_order(axis)))
                )
            block = Block(stores=stores)
            return block if step > 0 else block.mirrored(axis, chunks + 1)

        def by_chunk(block: Block, first: int, apart: int, along: int) -> Block:
            block = block.moved(axis, first, {chunk_axis: apart, axis: along})
            return block if step > 0 else block.mirrored(chunk_axis, chunks)

        totals, carried = states("chunk_totals"), states("chunk_states")
        body = resized(steps, chunks), in_order(chunk_axis), by_chunk(before, head, steps, 1)
        self._walk(resized(head), self.axes, before, after, last=totals.moved(axis, 0, {axis: 0}))
        self._walk(*body, _NOTHING, last=by_chunk(totals, 1, 1, 0))
        self._scan(resized(chunks + 1), _reading(totals), carried)
        self._walk(*body, by_chunk(after, head, steps, 1), by_chunk(_reading(carried), 0, 1, 0))

    def _walk(
        self,
        extents: Sequence[int],
        axes: Sequence[int],
        before: Block,
        after: Block,
        carried: Block = _NOTHING,
        last: Block = _NOTHING,
    ) -> None:
        spec, (axis,) = self.spec, self.spec.walked
        if not extents[axis]:
            return
        context: dict[str, Any] = {"carried": carried, "last": last}
        if spec.template == "sum_tiles":
            backwards = any(
                a.tensor and a.stride(axis) < 0 for a in before.accesses + after.accesses
            )
            blocks = [b.mirrored(axis, extents[axis]) if backwards else b for b in (before, after)]
            lanes = [*carried.accesses, *last.accesses]
            if nest := arrange_along(spec.chip, extents, axes, blocks, axis, lanes):
                context |= {"before": blocks[0], "after": blocks[1], "backwards": backwards}
                self.launch("sum_tiles", nest, nest.items // nest.column_tiles, **context)
                return
        join = self.block(spec.join)
        blocks = [before, after, join, carried, last]
        nest = arrange(spec.chip, extents, axes, blocks, walked=[axis], states=len(spec.states))
        self.launch("scan_steps", nest, before=before, after=after, join=join, **context)


def _reading(states: Block) -> Block:
    loads = [(f"total{number}", access) for number, (_, access) in enumerate(states.stores)]
    return Block(loads=loads, results=[name for name, _ in loads])
