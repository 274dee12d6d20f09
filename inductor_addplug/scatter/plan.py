"""How to run the scatters that share an index. Pure: no tensor and no compiler is touched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from ..graph.nodes import accumulator_type
from ..hardware.targets import SECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import ceil_pow2, clamp, floor_pow2
from ..report import Refusal
from ..settings import Settings
from .problem import ScatterProblem
from .tiling import CACHED_BYTES, single_launch_tile, stays_cached

# Measured on an H200, in microseconds. They only rank strategies, so their ratios matter.
_LAUNCH = 5.0  # with the host's share
_BYTE = 1 / 4e6
_ATOMIC_SECTOR, _CACHED_ATOMIC_SECTOR = 15e-6, 12.5e-6  # one request for up to 32 bytes
_ATOMIC_ENTRY = 8e-6
_SEGMENT_ENTRY = 20e-6
_ORDER_ENTRY = 43e-6
_ORDER_LAUNCHES = 5

PADDED_WIDTH = 3  # wider rows lose more to the padding's mask than they gain from whole vectors

_CHEAP_REPLICA_CELLS = 2**20  # filling and summing this many costs about a launch
_PRIVATE_CELLS, _PRIVATE_LANES, _PRIVATE_STEPS = 2**22, 8192, 1024
_MATCHING_ENTRIES, _MATCHING_PROGRAMS = 512, 512
_LARGE_ENTRIES = 2**15
_DIGIT_BITS = 8
_BAG_ELEMENTS = 2**24  # ATen takes one launch, and we take two or more
_SPARSE_CELLS = 2**24  # from here on, visiting every row of a table costs more than a sort


@dataclass(frozen=True)
class ScatterPlan:
    strategy: Literal["segments", "count", "atomics", "private", "single_launch", "ranks", "replay"]
    reason: str
    sm_count: int
    # Segments and counts.
    stable: bool = False  # entries of a row keep their order
    touched_rows_only: bool = False
    fan_ins: tuple[int, ...] = ()  # how many items of each level make one partial of the next
    # Atomics.
    replicas: int = 1
    direct: bool = False  # they go to the result itself, not to an accumulator
    # Whether the measures that pay only on large inputs are taken.
    large: bool = True
    tune: bool = True


@dataclass(frozen=True)
class RadixPlan:
    passes: int
    digit_bits: int
    tile: int

    @property
    def reach(self) -> int:
        """The most rows that it tells apart."""
        return int(2 ** (self.passes * self.digit_bits))


def plan_scatters(
    problems: Sequence[ScatterProblem], target: Gpu, settings: Settings
) -> list[ScatterPlan]:
    """One plan for each problem. They all have the same rows and entries."""
    launch = 0.0 if settings.force else _LAUNCH
    alone = [_plan_unordered(problem, target, settings) for problem in problems]
    savings = [
        _time(problem, plan, launch) - _segments_time(problem, launch) if plan else math.inf
        for problem, plan in zip(problems, alone, strict=True)
    ]
    ordered = sum(max(saving, 0) for saving in savings) > _ordering_time(problems[0], launch)
    return [
        plan if plan and (saving <= 0 or not ordered) else _plan_ordered(problem, target, settings)
        for problem, plan, saving in zip(problems, alone, savings, strict=True)
    ]


def plan_in_place(
    problem: ScatterProblem,
    otherwise: ScatterPlan,
    is_input: bool,
    target: Gpu,
    settings: Settings,
) -> ScatterPlan | None:
    """The plan to use if the base may be overwritten, where that is better."""
    if problem.fetches or _repays_accumulators(problem, otherwise):
        return None
    if otherwise.direct:
        return otherwise
    reason = "the table is updated in place"
    if _adds_directly(problem) and not _order_matters(problem, target):
        large = _is_large(problem, settings)
        tune = large and not target.deterministic
        plan = ScatterPlan("atomics", reason, target.sm_count, direct=True, large=large, tune=tune)
        # A new tensor is read and written once, and once more to be copied into an input.
        # Half of the first is free, since consumers would have read the table anyway.
        passes = 4 if is_input else 1
        copying = passes * problem.rows * problem.width * problem.dtype.itemsize * _BYTE
        saved = copying + is_input * _LAUNCH
        is_better = _time(problem, plan, 0) < _time(problem, otherwise, 0) + saved
        return plan if is_better else None
    is_large_table = settings.force or problem.rows * problem.width >= 2**22
    if is_large_table and 4 * problem.entries <= problem.rows:
        return _plan_touched_rows(problem, target, settings)
    return None


def plan_bags(problem: ScatterProblem, target: Gpu, settings: Settings) -> ScatterPlan | Refusal:
    """With no partials: ATen does not share out a long bag either."""
    if problem.entries * problem.width < _BAG_ELEMENTS and not settings.force:
        return Refusal("it is too small to gain")
    reason = "its offsets order the entries"
    return ScatterPlan("segments", reason, target.sm_count, True, tune=not target.deterministic)


def _plan_touched_rows(problem: ScatterProblem, target: Gpu, settings: Settings) -> ScatterPlan:
    return ScatterPlan(
        "segments",
        "few entries for a large table, so only their rows are visited",
        target.sm_count,
        stable=True,
        touched_rows_only=True,
        fan_ins=_fan_ins(problem),
        large=_is_large(problem, settings),
        tune=False,
    )


def _plan_ordered(problem: ScatterProblem, target: Gpu, settings: Settings) -> ScatterPlan:
    stable, large = target.deterministic, _is_large(problem, settings)
    if problem.fetches:
        reason = "each entry must see those before it"
        return ScatterPlan(problem.fetches, reason, target.sm_count, stable, large=large)
    if _only_counts(problem):
        reason = "it counts the entries of an ordering"
        return ScatterPlan("count", reason, target.sm_count, stable, large=large)
    return ScatterPlan(
        "segments",
        "the order of the sum must repeat"
        if _order_matters(problem, target)
        else "its sums are taken in stages, as in eager"
        if problem.sums_in_stages
        else "ordering the entries costs less than atomics",
        target.sm_count,
        stable,
        fan_ins=_fan_ins(problem),
        large=large,
        tune=large and not stable,
    )


def _plan_unordered(problem: ScatterProblem, target: Gpu, settings: Settings) -> ScatterPlan | None:
    cells = problem.rows * problem.width
    if problem.fetches:
        return None
    if not settings.force and _is_tiny(problem):
        return ScatterPlan("single_launch", "it is small enough for one launch", target.sm_count)
    is_sparse = cells >= _SPARSE_CELLS and 16 * problem.entries <= problem.rows
    if is_sparse and (_order_matters(problem, target) or not _adds_directly(problem)):
        return _plan_touched_rows(problem, target, settings)
    if problem.sums_in_stages:
        return None
    if _order_matters(problem, target):
        wanted = max(_PRIVATE_LANES, ceil_pow2(-(-problem.entries // _PRIVATE_STEPS)))
        lanes = floor_pow2(min(_PRIVATE_CELLS // cells, problem.entries // 16, wanted))
        fits = problem.fixed_output and problem.width < WARP and lanes >= WARP
        if not fits or problem.entries > lanes * _PRIVATE_STEPS:
            return None
        return ScatterPlan(
            "private", "few bins, and the sums must repeat", target.sm_count, replicas=lanes
        )

    large = _is_large(problem, settings)
    may_be_direct = _adds_directly(problem) and (problem.rows_contiguous or is_sparse or not large)
    is_replicated = large and (not may_be_direct or _repays_replicas(problem))
    replicas = _replicas(problem) if is_replicated else 1
    direct = may_be_direct and replicas == 1
    reason = (
        "few, contended bins" if replicas > 4 else "atomics cost less than ordering the entries"
    )
    tune = large and not target.deterministic
    return ScatterPlan(
        "atomics", reason, target.sm_count, replicas=replicas, direct=direct, large=large, tune=tune
    )


def _replicas(problem: ScatterProblem) -> int:
    """Copies of the accumulator, which spread the requests for a popular row."""
    cells = problem.rows * problem.width
    # Filling and summing them must cost little beside the atomics themselves.
    wanted = min(_CHEAP_REPLICA_CELLS, problem.entries * min(problem.width, 4) // 4) // cells
    # A hub in a row of one sector holds up its cache slice for long. So many replicas slow an
    # even index by a sixth, which only a scatter that needs accumulators anyway can afford.
    is_one_sector = 4 <= problem.width <= 8 and not _adds_directly(problem)
    if is_one_sector and problem.entries >= 2**20 and 4 * 4 * cells <= CACHED_BYTES:
        wanted = max(wanted, 4)
    most = 2048 if problem.fixed_output else 4  # workspace must stay in proportion as rows grow
    return floor_pow2(min(wanted, most, problem.entries // (3 * problem.rows)))


def _repays_replicas(problem: ScatterProblem) -> bool:
    """Whether they are worth a launch more than stock takes, even if the index has no hub."""
    is_contended = problem.entries >= 128 * problem.rows * problem.width
    hides_a_launch = problem.entries * _sectors(problem) >= 6 * 2**20
    return is_contended or hides_a_launch or _gains_from_layout(problem)


def _gains_from_layout(problem: ScatterProblem) -> bool:
    """A row of accumulators takes one request where the result's row would take several."""
    # Padding saves little for each entry, and costs a pass over the rows.
    repays_padding = problem.width == PADDED_WIDTH and problem.entries >= 32 * problem.rows
    return problem.entries >= 2**20 and (repays_padding or not problem.rows_contiguous)


def _sectors(problem: ScatterProblem) -> int:
    return -(-problem.width * accumulator_type(problem.dtype).itemsize // SECTOR_BYTES)


def _repays_accumulators(problem: ScatterProblem, plan: ScatterPlan) -> bool:
    """Whether replicas or padding save more than the launches that fill and sum them."""
    return plan.strategy == "atomics" and plan.replicas > (1 if _gains_from_layout(problem) else 64)


def _is_tiny(problem: ScatterProblem) -> bool:
    """Matching takes rows times entries, so sizes that may grow rule it out."""
    programs = problem.rows * -(-problem.width // single_launch_tile(problem)["COLUMNS"])
    is_fixed = problem.fixed_output and problem.fixed_entries
    return is_fixed and problem.entries <= _MATCHING_ENTRIES and programs <= _MATCHING_PROGRAMS


def _is_large(problem: ScatterProblem, settings: Settings) -> bool:
    return settings.force or problem.entries >= _LARGE_ENTRIES


def _order_matters(problem: ScatterProblem, target: Gpu) -> bool:
    rounds = problem.dtype.is_floating_point and problem.combiner in ("sum", "mean")
    return target.deterministic and rounds


def _adds_directly(problem: ScatterProblem) -> bool:
    is_plain_sum = problem.combiner == "sum" and problem.include_self
    return is_plain_sum and problem.dtype == accumulator_type(problem.dtype)


def _only_counts(problem: ScatterProblem) -> bool:
    return problem.counts and problem.combiner == "sum" and problem.dtype != torch.bool


def _ordering_time(problem: ScatterProblem, launch: float) -> float:
    return _ORDER_LAUNCHES * launch + problem.entries * _ORDER_ENTRY


def _time(problem: ScatterProblem, plan: ScatterPlan, launch: float) -> float:
    """Beyond one reading and writing of the base."""
    if plan.strategy == "single_launch" or plan.touched_rows_only:
        return 0
    if plan.strategy in ("segments", "count"):
        return _ordering_time(problem, launch) + _segments_time(problem, launch)
    row_bytes = problem.width * accumulator_type(problem.dtype).itemsize
    sector_time = _CACHED_ATOMIC_SECTOR if stays_cached(problem) else _ATOMIC_SECTOR
    extra_passes = 0 if plan.direct else 2 * plan.replicas
    return (
        (2 if plan.direct else 3) * launch
        + problem.entries * (_ATOMIC_ENTRY + _sectors(problem) * sector_time)
        + problem.rows * row_bytes * extra_passes * _BYTE
    )


def _segments_time(problem: ScatterProblem, launch: float) -> float:
    if _only_counts(problem):
        return launch
    row_bytes = problem.width * problem.dtype.itemsize
    fetched = max(row_bytes, SECTOR_BYTES * (1 if problem.rows_contiguous else problem.width))
    launches = 1 + len(_fan_ins(problem))
    return launches * launch + problem.entries * max(_SEGMENT_ENTRY, fetched * _BYTE)


def _fan_ins(problem: ScatterProblem) -> tuple[int, ...]:
    """Enough levels that no row is long to sum."""
    if problem.entries > 4096 or not problem.fixed_entries:
        return 32, 64
    return (32,) if problem.entries > 64 else ()


def lists_partial_sums(partials: int) -> bool:
    """Whether starting a program for every partial would cost more than two further launches."""
    return partials >= 2**15


def counter_replicas(problem: ScatterProblem) -> int:
    most = clamp(2**12 // problem.rows, 16, 64) if problem.fixed_output else 4
    return floor_pow2(min(problem.entries // (3 * problem.rows), most))


def plan_radix(problem: ScatterProblem) -> RadixPlan:
    """MixedRadixIndex narrow enough that a tile's keys move in runs, and not one by one."""
    rows = problem.rows if problem.fixed_output else 4 * problem.rows  # room to grow
    bits = max((rows - 1).bit_length(), 1)
    passes = -(-bits // _DIGIT_BITS)
    digit_bits = max(-(-bits // passes), 5) if problem.fixed_output else _DIGIT_BITS
    # A sort of few entries waits on its slowest warp, so there the warps take less each.
    return RadixPlan(passes, digit_bits, 1024 if problem.entries >= 2**19 else 256)
