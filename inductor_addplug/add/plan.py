"""Which template a pointwise kernel gets. Pure: no tensor and no compiler is touched."""

import math
from dataclasses import dataclass

from ..hardware.targets import LINE_BYTES, VECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import Config, candidates, ceil_pow2
from ..report import Refusal
from ..settings import Settings
from .problem import AddProblem, OperandLayout

_TRANSPOSING_TILE = 4096, 64, 8  # for operands that differ in layout: cells, columns and warps
_THINNEST_PLANE = 32  # A thinner one would leave most of that tile unused.


@dataclass(frozen=True)
class AddPlan:
    template: str
    reason: str
    tiles: list[Config]
    long_rows: bool = False  # Most flat tiles lie inside one row.
    transposed_axis: int | None = None  # Some operand runs along this axis, not along the last.
    down_first: bool = False  # Consecutive programs move along that axis.
    # Sizes that change may leave the range that fills the tiles. Flat tiles then take over.
    fewest_rows: int | None = None
    fewest_columns: int | None = None
    most_columns: int | None = None
    otherwise: "AddPlan | None" = None


def plan_add(problem: AddProblem, gpu: Gpu, settings: Settings) -> AddPlan | Refusal:
    costs, elements, width = gpu.costs, math.prod(problem.extents), problem.extents[-1]
    tune = elements >= costs.small_add_elements
    if not tune and not settings.takes_all:
        return Refusal("it is too small to gain")
    moving = [operand for operand in problem.operands if any(operand.strides)] or problem.operands
    full = [operand for operand in moving if all(operand.strides) or operand.gathered] or moving
    # Each thread moves sixteen bytes of the narrowest full-size operand, within reason.
    sizes = [operand.itemsize for operand in full]
    vector = min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes))
    one_round = 4 * WARP * vector  # Four warps move so many elements at once.

    def tiles(*shapes: tuple[int, int, int], rows: int) -> list[Config]:
        configs = []
        for cells, columns, warps in shapes:
            columns = min(columns, ceil_pow2(width))
            height = min(cells // columns, ceil_pow2(rows))
            configs.append({"ROWS": height, "COLUMNS": columns, "num_warps": warps})
        return candidates(configs, tune)

    def flat(*shapes: tuple[int, bool, int], long_rows: bool = False) -> AddPlan:
        configs = [
            {"TILE": size, "VECTORS": int(wide), "num_warps": warps} for size, wide, warps in shapes
        ]
        return AddPlan(
            "flat_tiles", "its operands share a layout", candidates(configs, tune), long_rows
        )

    usual = one_round, True, 4
    if (axis := _transposed_axis(problem)) is not None:
        is_thin = min(problem.extents[axis], width) < _THINNEST_PLANE
        if is_thin and not settings.takes_all:
            return Refusal("its operands differ in layout, in planes too thin to fill a tile")
        # Flat tiles would take over from thin planes, and only tuning could then turn to stock's.
        is_final = settings.deterministic or settings.launcher == "cpp_wrapper"
        if is_final and not (problem.is_fixed or settings.takes_all):
            return Refusal("its operands differ in layout, in planes whose size can change")
        configs = tiles(_TRANSPOSING_TILE, rows=problem.extents[axis])
        # Finishing the shorter side first keeps both operands' DRAM pages together.
        down_first = problem.extents[axis] < width
        return AddPlan(
            "row_tiles",
            "its operands differ in layout",
            configs,
            transposed_axis=axis,
            down_first=down_first,
            fewest_rows=min(problem.extents[axis], _THINNEST_PLANE),
            fewest_columns=min(width, _THINNEST_PLANE),
            otherwise=flat(usual),
        )

    has_rows = len(problem.extents) > 1
    is_wide = has_rows and width >= costs.gapped_row
    has_gaps = is_wide and any(_has_gaps(operand, width) for operand in problem.operands)
    long_rows = has_rows and width >= costs.long_row and width % vector != 0 and not has_gaps
    fills_row_tiles = has_rows and width >= costs.tiled_row and width % 4 == 0
    if fills_row_tiles and (has_gaps or not problem.fixed_rows):
        even = max(width & -width, 8 * vector)  # It leaves few columns of a tile unused.
        configs = tiles(
            (2 * one_round, min(even, one_round), 4),
            (one_round, one_round, 4),
            rows=elements // width,
        )
        reason = "its rows lie apart" if has_gaps else "it broadcasts over rows of varying size"
        widest = max(config["COLUMNS"] for config in configs)
        return AddPlan(
            "row_tiles",
            reason,
            configs,
            fewest_columns=widest // 2,
            most_columns=widest if widest * min(sizes) < LINE_BYTES else None,
            otherwise=flat(usual),
        )
    if has_gaps:  # Misaligned loads are narrow, so a thread needs many in flight.
        return flat((2 * one_round, True, 2), (one_round, True, 1), (one_round // 2, False, 4))
    return flat(usual, long_rows=long_rows)


def _transposed_axis(problem: AddProblem) -> int | None:
    for operand in problem.operands:
        if operand.strides[-1] > 1 and 1 in operand.strides:
            return operand.strides.index(1)
    return None


def _has_gaps(operand: OperandLayout, width: int) -> bool:
    """Whether the operand's rows are runs of memory that do not follow one another."""
    return operand.strides[-1] == 1 and (operand.gathered or operand.strides[-2] > width)
