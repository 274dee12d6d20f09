"""A kernel's loops: each vector core takes items in turn, and an item is one tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..hardware.targets import Ascend
from ..hardware.tiles import ceil_pow2, clamp, floor_pow2
from .accesses import Access, Block
from .spec import ROW_BYTES

_FEWEST_ELEMENTS = 1024  # a tile is not cut below this just to occupy more cores
_RESERVED_BYTES = 16 * 1024  # of the Unified Buffer: for scalars, indices and single rows
_TRANSPOSED_SIDE = 32  # a whole block of the narrowest type
_NO_AXIS = -1


class Loop(NamedTuple):
    axis: int  # Of several that were merged, this is the fastest.
    extent: int


_UNIT = Loop(_NO_AXIS, 1)


@dataclass(frozen=True)
class LoopNest:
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


def is_transposed(access: Access, rows: Loop | None, columns: Loop) -> bool:
    """Whether its neighbours in memory lie down the tile, so that it is moved transposed."""
    down, across = _tile_strides(access, rows, columns)
    return bool(access.tensor) and access.repeats_along is None and down == 1 and across > 1


def _tile_strides(access: Access, rows: Loop | None, columns: Loop) -> list[int]:
    return [access.stride(loop.axis) if loop else 0 for loop in (rows, columns)]


def capacity(
    chip: Ascend,
    blocks: Sequence[Block],
    states: int,
    rows: Loop | None = None,
    columns: Loop = _UNIT,
) -> int:
    """The most elements that a tile may have."""
    needed, is_padded = 16 * states + sum(block.scratch_bytes for block in blocks), False
    for access in (access for block in blocks for access in block.accesses):
        # Transfers are double-buffered, and all but 32-bit values are converted.
        width, transposes = max(access.dtype.itemsize, 4), is_transposed(access, rows, columns)
        needed += width * (2 + (access.dtype.itemsize != 4) + transposes)
        down, across = _tile_strides(access, rows, columns)
        is_padded |= bool(access.tensor) and (across or down) > 1 and not transposes
    # After one strided transfer, the compiler gives every element of every tile a block.
    needed *= ROW_BYTES // 4 if is_padded else 1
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
) -> LoopNest:
    """`axes` are shared out among the items, and are listed from the slowest in memory.

    The chip vectorises only addresses that rise evenly. So an axis along which an index varies,
    or an operand runs backwards, is never tiled; nor is one of `scalar`.
    """
    accesses = _all_accesses(blocks)
    loops, tileable = _loops(extents, axes, accesses, scalar)
    repeating = [loop for loop in tileable if any(a.repeats_along == loop.axis for a in accesses)]
    columns = (repeating or tileable or [_UNIT])[-1]
    # A repeated block gives a tile one more axis, which narrowing to bytes would pad as well.
    is_flat = bool(repeating) and _has_bytes(blocks)
    others = [loop for loop in tileable if loop != columns and not is_flat]
    transposing = [
        loop for loop in others if any(is_transposed(a, loop, columns) for a in accesses)
    ]
    rows = (transposing or others)[-1] if others else None

    share = math.prod(loop.extent for loop in loops) // chip.cores
    wanted, narrowest = max(ceil_pow2(share), _FEWEST_ELEMENTS), _narrowest(accesses)
    elements = min(wanted, capacity(chip, blocks, states, rows, columns))
    fewest_rows = _TRANSPOSED_SIDE if transposing or _has_bytes(blocks) else 1
    width = max(min(ceil_pow2(columns.extent), elements // fewest_rows), narrowest)
    height = min(max(ceil_pow2(rows.extent), fewest_rows), elements // width) if rows else 1
    if height < max(fewest_rows, 2):
        rows, height = None, 1
        elements = min(wanted, capacity(chip, blocks, states, None, columns))
        width = max(min(ceil_pow2(columns.extent), elements), narrowest)
    outer = [loop for loop in loops if loop not in (rows, columns)]
    return LoopNest(outer, _loops(extents, walked, accesses)[0], rows, columns, (height, width))


def arrange_along(
    chip: Ascend,
    extents: Sequence[int],
    axes: Sequence[int],
    blocks: Sequence[Block],
    steps: int,
    lanes: Sequence[Access],
) -> LoopNest | None:
    """For a kernel whose columns are `steps`, and which transposes its tiles, if they fit.

    `lanes` are further accesses, with one value for each row.
    """
    accesses, columns = _all_accesses(blocks), Loop(steps, extents[steps])
    scalar = [axis for axis in axes if any(access.stride(axis) != 1 for access in lanes)]
    loops, tileable = _loops(extents, axes, [*accesses, *lanes], scalar)
    rows = (tileable or [_UNIT])[-1]
    elements = capacity(chip, blocks, 2, rows, columns)
    transposes = _has_bytes(blocks) or any(is_transposed(a, rows, columns) for a in accesses)
    fewest_rows = _TRANSPOSED_SIDE if transposes else 16
    if elements < fewest_rows * _TRANSPOSED_SIDE:
        return None
    share = math.prod(loop.extent for loop in loops) // chip.cores
    width = clamp(ceil_pow2(columns.extent), _TRANSPOSED_SIDE, elements // fewest_rows)
    height = clamp(ceil_pow2(min(rows.extent, share)), fewest_rows, elements // width)
    return LoopNest([loop for loop in loops if loop != rows], (), rows, columns, (height, width))


def _all_accesses(blocks: Sequence[Block]) -> list[Access]:
    return [own for block in blocks for access in block.accesses for own in access.with_indices()]


def _has_bytes(blocks: Sequence[Block]) -> bool:
    """The chip narrows to 8 bits by transposing, which pads a tile to a whole block of rows."""
    stored = (access.dtype for block in blocks for access in block.accesses)
    is_cast = any("int8" in line for block in blocks for line in block.lines)
    return is_cast or any(dtype in (torch.int8, torch.uint8) for dtype in stored)


def _narrowest(accesses: Sequence[Access]) -> int:
    return ROW_BYTES // min(4, *(access.dtype.itemsize for access in accesses))


def _loops(
    extents: Sequence[int],
    axes: Sequence[int],
    accesses: Sequence[Access],
    scalar: Sequence[int] = (),
) -> tuple[list[Loop], list[Loop]]:
    """The axes, merged where every access allows it; and those of them that may be tiled."""
    indices = [lookup.indices for access in accesses for lookup in access.indirect]

    def is_tileable(axis: int) -> bool:
        is_even = all(access.stride(axis) >= 0 for access in accesses if access.tensor)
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
