"""How to run a scan. Pure: no tensor and no compiler is touched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..hardware.targets import SECTOR_BYTES, Gpu
from ..hardware.tiles import size_ranges
from ..report import Refusal
from ..settings import Settings
from .problem import ScanProblem
from .tiling import Tiling, column_tiling, fewest_lanes, lanes_in_a_vector, row_tiling

_LENGTHS = 32, 512  # A length that can change gets tiles for each range up to these.
_TYPICAL_SPLIT_LENGTH = 2**20


@dataclass(frozen=True)
class ScanPlan:
    """It serves the calls whose sizes lie within its bounds, unless an earlier plan does."""

    template: str
    reason: str
    tiling: Tiling
    most_lanes: int | None = None
    shortest: int | None = None
    longest: int | None = None


def plan_scan(problem: ScanProblem, gpu: Gpu, settings: Settings) -> Sequence[ScanPlan] | Refusal:
    along_rows = _runs_along_rows(problem)
    must_repeat = settings.deterministic and problem.order_sensitive
    if not (settings.takes_all or must_repeat) and (refusal := _refusal(problem, gpu)):
        return refusal

    def tiling(length: int, is_split: bool) -> Tiling:
        typical = replace(problem, length=length)
        # The tile decides how a sum is grouped, so where bits must repeat it is not left to a race.
        tune = typical.elements >= gpu.costs.tuned_scan_elements and not must_repeat
        return (row_tiling if along_rows else column_tiling)(typical, gpu, is_split, tune)

    most_lanes, shortest = _split_bounds(problem, gpu, along_rows)
    length = problem.length if problem.length >= shortest else _TYPICAL_SPLIT_LENGTH
    plans = [ScanPlan("lookback", "few, long lanes", tiling(length, True), most_lanes, shortest)]
    walk = (
        ("row_walk", "it runs along memory")
        if along_rows
        else ("column_walk", "its lanes lie side by side in memory")
    )
    for length, longest in size_ranges(problem.length, () if problem.fixed_length else _LENGTHS):
        plans.append(ScanPlan(*walk, tiling(length, False), longest=longest))
    return plans


def _split_bounds(problem: ScanProblem, gpu: Gpu, along_rows: bool) -> tuple[int, int]:
    """Up to so many lanes would leave the card idle, and from this length on they are cut up."""
    costs = gpu.costs
    if not along_rows:
        is_slow = problem.itemsize >= 4 and lanes_in_a_vector(problem) < 4
        supply = costs.few_scalar_lane_bytes_per_sm if is_slow else costs.few_lane_bytes_per_sm
        return supply * gpu.sm_count // max(problem.itemsize, 2), costs.split_column_length
    together = fewest_lanes(problem)
    length = (
        costs.split_row_words // problem.words if together == 1 else costs.split_transposing_length
    )
    return costs.rows_per_sm * gpu.sm_count * together - 1, length + 1


def stock_copes(problem: ScanProblem, gpu: Gpu) -> bool:
    """Whether the lanes are so many or so short that stock's kernel keeps the card busy."""
    costs = gpu.costs
    along_rows = _runs_along_rows(problem)
    # Its kernel follows the operands, and needs many more lanes if it must read across them.
    reads_rows = along_rows and not problem.lanes_contiguous
    lanes_per_sm = costs.rows_per_sm if reads_rows else costs.stock_columns_per_sm
    longest = costs.stock_row_length if along_rows else costs.short_scan_length
    return problem.lanes >= lanes_per_sm * gpu.sm_count or problem.length <= longest


def _runs_along_rows(problem: ScanProblem) -> bool:
    return problem.inner == 1 or (problem.steps_contiguous and not problem.lanes_contiguous)


def _refusal(problem: ScanProblem, gpu: Gpu) -> Refusal | None:
    costs, along_rows = gpu.costs, _runs_along_rows(problem)
    if problem.length <= costs.short_scan_length and problem.elements < costs.small_scan_elements:
        return Refusal("it is too small to gain")
    if not stock_copes(problem, gpu):
        return None
    if not along_rows and problem.inner * problem.itemsize < SECTOR_BYTES:
        return Refusal("its lanes are many, but too narrow to gain from vectors")
    if along_rows and problem.length < costs.shortest_row:
        return Refusal("its rows are too short to gain from vectors")
    is_small = problem.elements < costs.small_transposing_elements
    if problem.is_strided or (is_small and along_rows and fewest_lanes(problem) > 1):
        return Refusal("its operands and its result differ in layout, which stock tiles better")
    if problem.beside_reduction:
        return Refusal("stock runs it in one kernel with a reduction over the same axis")
    return None
