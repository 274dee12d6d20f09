"""A kernel's loops: each vector core takes items in turn, and an item is a tile of the frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..target import Ascend
from ..tiles import ceil_pow2, clamp, floor_pow2
from .accesses import Access, Block
from .job import ROW_BYTES

_FEWEST_ELEMENTS = 1024  # a tile is not cut below this just to occupy more cores
_RESERVED_BYTES = 16 * 1024  # of the Unified Buffer: for scalars, indices and single rows
_NO_AXIS = -1


class Loop(NamedTuple):
    axis: int  # of the frame; of several that were merged, the fastest
    extent: int


_UNIT = Loop(_NO_AXIS, 1)


@dataclass(frozen=True)
class Nest:
    outer: Sequence[Loop]  # one position for each item
    walked: Sequence[Loop]  # the template goes through these for each item
    rows: Loop | None
    columns: Loop
    tile: tuple[int, int]

    @property
    def row_tiles(self) -> int:
        return -(-self.rows.extent // self.tile[0]) if self.rows else 1

    @property
    def column_tiles(self) -> int:
        return -(-self.columns.extent // self.tile[1])

    @property
    def items(self) -> int:
        return math.prod(loop.extent for loop in self.outer) * self.row_tiles * self.column_tiles


def capacity(chip: Ascend, blocks: Sequence[Block], states: int, column: int | None = None) -> int:
    """The most elements that a tile may have."""
    needed = 16 * states + sum(block.scratch_bytes for block in blocks)
    for access in (access for block in blocks for access in block.accesses):
        # Transfers are double-buffered, and one that is strided pads each element to a block.
        is_strided = access.tensor and column is not None and access.stride(column) not in (0, 1)
        needed += 2 * (ROW_BYTES if is_strided else access.dtype.itemsize)
        needed += 4 * (access.dtype.itemsize != 4 or not access.tensor)  # to convert it
    return floor_pow2((chip.buffer_bytes - _RESERVED_BYTES) // needed)


def arrange(
    chip: Ascend,
    extents: Sequence[int],
    axes: Sequence[int],
    blocks: Sequence[Block],
    *,
    walked: Sequence[int] = (),
    scalar: Sequence[int] = (),
    states: int = 0,
) -> Nest:
    """`axes` are shared out among the items, and are listed from the slowest in memory.

    The chip vectorises only addresses that rise evenly. So an axis along which an index varies,
    or an operand runs backwards, is never tiled; nor is one of `scalar`.
    """
    accesses = _all_accesses(blocks)
    loops, tileable = _loops(extents, axes, accesses, scalar)
    repeating = [loop for loop in tileable if any(a.repeats_along == loop.axis for a in accesses)]
    columns = (repeating or tileable or [_UNIT])[-1]
    others = [loop for loop in tileable if loop != columns]

    most = capacity(chip, blocks, states, columns.axis)
    share = math.prod(loop.extent for loop in loops) // chip.cores
    elements = min(most, max(ceil_pow2(share), _FEWEST_ELEMENTS))
    narrowest = _narrowest(accesses)
    width = clamp(ceil_pow2(columns.extent), narrowest, max(elements, narrowest))
    height = min(ceil_pow2(others[-1].extent), elements // width) if others else 1
    rows = others[-1] if height > 1 else None
    outer = [loop for loop in loops if loop not in (rows, columns)]
    return Nest(outer, _loops(extents, walked, accesses)[0], rows, columns, (max(height, 1), width))


def arrange_turned(
    chip: Ascend, extents: Sequence[int], axes: Sequence[int], blocks: Sequence[Block], steps: int
) -> Nest:
    """For a kernel that walks along `steps` in tiles, which it transposes."""
    accesses = _all_accesses(blocks)
    loops, tileable = _loops(extents, axes, accesses, ())
    rows = (tileable or [_UNIT])[-1]
    elements, narrowest = capacity(chip, blocks, 2, steps), max(_narrowest(accesses), 16)
    share = math.prod(loop.extent for loop in loops) // chip.cores
    width = clamp(ceil_pow2(extents[steps]), 32, elements // 16)
    height = clamp(ceil_pow2(min(rows.extent, share)), 16, elements // width)
    outer = [loop for loop in loops if loop != rows]
    return Nest(outer, (), rows, Loop(steps, extents[steps]), (height, max(width, narrowest)))


def _all_accesses(blocks: Sequence[Block]) -> list[Access]:
    return [own for block in blocks for access in block.accesses for own in access.with_indices()]


def _narrowest(accesses: Sequence[Access]) -> int:
    return ROW_BYTES // min(4, *(access.dtype.itemsize for access in accesses))


def _loops(
    extents: Sequence[int],
    axes: Sequence[int],
    accesses: Sequence[Access],
    scalar: Sequence[int] = (),
) -> tuple[list[Loop], list[Loop]]:
    """The axes, merged where every access allows it; and those of them that may be tiled."""
    indices = [jump.indices for access in accesses for jump in access.jumps]

    def is_tileable(axis: int) -> bool:
        is_even = all(access.stride(axis) >= 0 for access in accesses)
        return axis not in scalar and is_even and not any(i.stride(axis) for i in indices)

    def merges(slow: int, fast: int) -> bool:
        return is_tileable(slow) == is_tileable(fast) and all(
            access.stride(slow) == access.stride(fast) * extents[fast]
            and access.repeats_along not in (slow, fast)
            for access in accesses
        )

    loops: list[Loop] = []
    for axis in (axis for axis in axes if extents[axis] != 1):
        merged = loops.pop().extent if loops and merges(loops[-1].axis, axis) else 1
        loops.append(Loop(axis, merged * extents[axis]))
    return loops, [loop for loop in loops if is_tileable(loop.axis)]
