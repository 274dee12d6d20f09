"""How to run the scatters that share an index. Pure: no tensor and no compiler is touched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from ..graph.nodes import accumulator_type
from ..hardware.targets import SECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import ceil_pow2, floor_pow2
from ..report import Refusal
from ..settings import Settings
from .problem import ScatterProblem
from .tiling import single_launch_tile, stays_cached

ATOMIC_VECTOR = 4  # A vector atomic adds so many float32 values.


@dataclass(frozen=True)
class ScatterPlan:
    strategy: Literal["segments", "count", "atomics", "private", "single_launch", "ranks", "replay"]
    reason: str
    # For segments and counts.
    stable: bool = False  # The entries of a row keep their order.
    touched_rows_only: bool = False
    fan_ins: tuple[int, ...] = ()  # So many items of each level make one partial sum of the next.
    # For atomics.
    replicas: int = 1
    direct: bool = False  # They go to the result itself, not to an accumulator.
    # Whether the measures that pay only on large inputs are taken.
    large: bool = True
    tune: bool = True


def plan_scatters(
    problems: Sequence[ScatterProblem], gpu: Gpu, settings: Settings
) -> list[ScatterPlan]:
    """One plan for each problem. They have the same rows and entries, so one sort serves all."""
    launch = 0.0 if settings.force else gpu.costs.launch
    alone = [_plan_unordered(problem, gpu, settings) for problem in problems]
    savings = [
        _time(problem, plan, gpu, launch) - _segments_time(problem, gpu, launch)
        if plan
        else math.inf
        for problem, plan in zip(problems, alone, strict=True)
    ]
    ordered = sum(max(saving, 0) for saving in savings) > _sort_time(problems[0], gpu, launch)
    return [
        plan if plan and (saving <= 0 or not ordered) else _plan_ordered(problem, gpu, settings)
        for problem, plan, saving in zip(problems, alone, savings, strict=True)
    ]


def plan_in_place(
    problem: ScatterProblem, otherwise: ScatterPlan, is_input: bool, gpu: Gpu, settings: Settings
) -> ScatterPlan | None:
    """The plan to use if the base may be overwritten, where that is better."""
    costs = gpu.costs
    if problem.fetches or _repays_accumulators(problem, otherwise, gpu):
        return None
    if otherwise.direct:
        return otherwise
    if _adds_directly(problem) and not _order_matters(problem, settings):
        large = _is_large(problem, gpu, settings)
        tune = large and not settings.deterministic
        reason = "the table is updated in place"
        plan = ScatterPlan("atomics", reason, direct=True, large=large, tune=tune)
        # A new tensor is read and written once, and once more to be copied into an input.
        # Half of the first is free, since consumers would have read the table anyway.
        passes = 4 if is_input else 1
        copying = passes * problem.cells * problem.dtype.itemsize * costs.byte
        saved = copying + is_input * costs.launch
        is_better = _time(problem, plan, gpu, 0) < _time(problem, otherwise, gpu, 0) + saved
        return plan if is_better else None
    is_large_table = settings.force or problem.cells >= costs.sparse_cells_in_place
    if is_large_table and problem.rows >= costs.sparse_rows_per_entry_in_place * problem.entries:
        return _plan_touched_rows(problem, gpu, settings)
    return None


def plan_bags(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> ScatterPlan | Refusal:
    """It takes no partial sums, because ATen does not share out a long bag either."""
    if problem.entries * problem.width < gpu.costs.bag_elements and not settings.force:
        return Refusal("it is too small to gain")
    reason = "its offsets order the entries"
    return ScatterPlan("segments", reason, stable=True, tune=not settings.deterministic)


def pads_rows(problem: ScatterProblem, gpu: Gpu) -> bool:
    """Whether accumulators get a spare column, so that one vector atomic adds a whole row.

    Wider rows lose more to the padding's mask than they gain from whole vectors.
    """
    return gpu.has_vector_atomics and problem.width == ATOMIC_VECTOR - 1


def _plan_touched_rows(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> ScatterPlan:
    return ScatterPlan(
        "segments",
        "few entries for a large table, so only their rows are visited",
        stable=True,
        touched_rows_only=True,
        fan_ins=_fan_ins(problem, gpu),
        large=_is_large(problem, gpu, settings),
        tune=False,
    )


def _plan_ordered(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> ScatterPlan:
    stable, large = settings.deterministic, _is_large(problem, gpu, settings)
    if problem.fetches:
        reason = "each entry must see those before it"
        return ScatterPlan(problem.fetches, reason, stable, large=large)
    if _only_counts(problem):
        return ScatterPlan("count", "it counts the entries of an ordering", stable, large=large)
    if _order_matters(problem, settings):
        reason = "the order of the sum must repeat"
    elif problem.sums_in_stages:
        reason = "its sums are taken in stages, as in eager"
    else:
        reason = "ordering the entries costs less than atomics"
    fan_ins, tune = _fan_ins(problem, gpu), large and not stable
    return ScatterPlan("segments", reason, stable, fan_ins=fan_ins, large=large, tune=tune)


def _plan_unordered(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> ScatterPlan | None:
    """The best plan that shares no sort, if there is one."""
    costs = gpu.costs
    if problem.fetches:
        return None
    if not settings.force and _is_tiny(problem, gpu):
        return ScatterPlan("single_launch", "it is small enough for one launch")
    has_few_entries = problem.rows >= costs.sparse_rows_per_entry * problem.entries
    is_sparse = has_few_entries and problem.cells >= costs.sparse_cells
    if is_sparse and (_order_matters(problem, settings) or not _adds_directly(problem)):
        return _plan_touched_rows(problem, gpu, settings)
    if problem.sums_in_stages or not problem.has_atomic:
        return None
    if _order_matters(problem, settings):
        return _plan_private(problem, gpu)

    large = _is_large(problem, gpu, settings)
    may_be_direct = _adds_directly(problem) and (problem.rows_contiguous or is_sparse or not large)
    is_replicated = large and (not may_be_direct or _repays_replicas(problem, gpu))
    replicas = _replicas(problem, gpu) if is_replicated else 1
    direct, tune = may_be_direct and replicas == 1, large and not settings.deterministic
    is_contended = replicas > costs.replicas_against_hubs
    reason = (
        "few, contended bins" if is_contended else "atomics cost less than ordering the entries"
    )
    return ScatterPlan("atomics", reason, replicas=replicas, direct=direct, large=large, tune=tune)


def _plan_private(problem: ScatterProblem, gpu: Gpu) -> ScatterPlan | None:
    """Each thread sums into a replica of its own, so the order of the sums is fixed."""
    costs = gpu.costs
    needed = ceil_pow2(-(-problem.entries // costs.most_private_steps))
    affordable = costs.private_cells // problem.cells, problem.entries // costs.fewest_private_steps
    replicas = floor_pow2(min(max(costs.private_replicas, needed), *affordable))
    fits = problem.fixed_output and problem.width < WARP and replicas >= WARP
    if not fits or problem.entries > replicas * costs.most_private_steps:
        return None
    return ScatterPlan("private", "few bins, and the sums must repeat", replicas=replicas)


def _replicas(problem: ScatterProblem, gpu: Gpu) -> int:
    """Copies of the accumulator, which spread the requests for a popular row."""
    costs = gpu.costs
    # Filling and summing them must cost little beside the atomics themselves.
    requests = problem.entries * min(problem.width, ATOMIC_VECTOR) // ATOMIC_VECTOR
    wanted = min(costs.cheap_replica_cells, requests) // problem.cells
    # A hub in a row of one sector holds up its cache slice for long. Replicas against that slow
    # an even index by a sixth, which only a scatter that needs accumulators anyway can afford.
    row_bytes = problem.width * torch.float32.itemsize
    is_one_sector = SECTOR_BYTES // 2 <= row_bytes <= SECTOR_BYTES and not _adds_directly(problem)
    are_cached = costs.replicas_against_hubs * problem.rows * row_bytes <= gpu.cached_bytes
    if is_one_sector and are_cached and problem.entries >= costs.entries_that_repay_a_layout:
        wanted = max(wanted, costs.replicas_against_hubs)
    most = costs.most_replicas if problem.fixed_output else costs.replicas_of_growing_rows
    return floor_pow2(min(wanted, most, useful_replicas(problem, gpu)))


def useful_replicas(problem: ScatterProblem, gpu: Gpu) -> int:
    return problem.entries // (gpu.costs.entries_per_replica_row * problem.rows)


def _repays_replicas(problem: ScatterProblem, gpu: Gpu) -> bool:
    """Whether they are worth a launch more than stock takes, even if the index has no hub."""
    is_contended = problem.entries >= gpu.costs.contended_entries_per_cell * problem.cells
    hides_a_launch = problem.entries * _sectors(problem) >= gpu.costs.sectors_that_hide_a_launch
    return is_contended or hides_a_launch or _gains_from_layout(problem, gpu)


def _gains_from_layout(problem: ScatterProblem, gpu: Gpu) -> bool:
    """A row of accumulators takes one request where the result's row would take several."""
    costs = gpu.costs
    # Padding saves little for each entry, and costs a pass over the rows.
    is_dense = problem.entries >= costs.entries_per_row_that_repay_padding * problem.rows
    saves_requests = (pads_rows(problem, gpu) and is_dense) or not problem.rows_contiguous
    return saves_requests and problem.entries >= costs.entries_that_repay_a_layout


def _sectors(problem: ScatterProblem) -> int:
    return -(-problem.width * accumulator_type(problem.dtype).itemsize // SECTOR_BYTES)


def _repays_accumulators(problem: ScatterProblem, plan: ScatterPlan, gpu: Gpu) -> bool:
    """Whether replicas or padding save more than the launches that fill and sum them."""
    fewest = 1 if _gains_from_layout(problem, gpu) else gpu.costs.replicas_worth_a_copy
    return plan.strategy == "atomics" and plan.replicas > fewest


def _is_tiny(problem: ScatterProblem, gpu: Gpu) -> bool:
    """One launch does work for every pair of a row and an entry, so neither may grow."""
    programs = problem.rows * -(-problem.width // single_launch_tile(problem)["COLUMNS"])
    return (
        problem.fixed_output
        and problem.fixed_entries
        and problem.entries <= gpu.costs.single_launch_entries
        and programs <= gpu.costs.single_launch_programs
    )


def _is_large(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    return settings.force or problem.entries >= gpu.costs.large_scatter_entries


def _order_matters(problem: ScatterProblem, settings: Settings) -> bool:
    is_exact = not problem.dtype.is_floating_point or problem.combiner in ("amax", "amin")
    return settings.deterministic and not is_exact


def _adds_directly(problem: ScatterProblem) -> bool:
    is_plain_sum = problem.combiner == "sum" and problem.include_self
    return is_plain_sum and problem.dtype == accumulator_type(problem.dtype)


def _only_counts(problem: ScatterProblem) -> bool:
    return problem.counts and problem.combiner == "sum" and problem.dtype != torch.bool


def _sort_time(problem: ScatterProblem, gpu: Gpu, launch: float) -> float:
    return gpu.costs.sort_launches * launch + problem.entries * gpu.costs.sort_entry


def _time(problem: ScatterProblem, plan: ScatterPlan, gpu: Gpu, launch: float) -> float:
    """The time that the plan takes beyond one reading and writing of the base."""
    costs = gpu.costs
    if plan.strategy == "single_launch" or plan.touched_rows_only:
        return 0  # These are chosen by their thresholds, and then always win.
    if plan.strategy in ("segments", "count"):
        return _sort_time(problem, gpu, launch) + _segments_time(problem, gpu, launch)
    sector = costs.cached_atomic_sector if stays_cached(problem, gpu) else costs.atomic_sector
    # Accumulators take a launch to be finished, and each replica is filled and read once.
    launches, passes = (2, 0) if plan.direct else (3, 2 * plan.replicas)
    return (
        launches * launch
        + problem.entries * (costs.atomic_entry + _sectors(problem) * sector)
        + problem.cells * accumulator_type(problem.dtype).itemsize * passes * costs.byte
    )


def _segments_time(problem: ScatterProblem, gpu: Gpu, launch: float) -> float:
    if _only_counts(problem):
        return launch
    row_bytes = problem.width * problem.dtype.itemsize
    fetched = max(row_bytes, SECTOR_BYTES * (1 if problem.rows_contiguous else problem.width))
    each_entry = max(gpu.costs.segment_entry, fetched * gpu.costs.byte)
    return (1 + len(_fan_ins(problem, gpu))) * launch + problem.entries * each_entry


def _fan_ins(problem: ScatterProblem, gpu: Gpu) -> tuple[int, ...]:
    """Enough levels of partial sums that no row is long to sum."""
    entries = problem.entries if problem.fixed_entries else math.inf
    return tuple(fan_in for fewest, fan_in in gpu.costs.partial_sum_levels if entries > fewest)
