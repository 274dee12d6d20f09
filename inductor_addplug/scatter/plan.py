"""How to run the scatters that share an index. Pure: no tensor and no compiler is touched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from ..graph.nodes import accumulator_type
from ..hardware.targets import SECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import floor_pow2
from ..report import Refusal
from ..settings import Settings
from . import estimates
from .problem import Region, ScatterProblem
from .sort.layout import HUB

ATOMIC_VECTOR = 4  # A vector atomic adds so many float32 values.

# In each strategy, `large` says whether the measures that pay only on large inputs are taken.


@dataclass(frozen=True)
class SingleLaunch:
    reason: str
    in_place: bool = False  # The first entry of each row updates it, and no other row is visited.


@dataclass(frozen=True)
class Atomics:
    reason: str
    large: bool
    tune: bool
    replicas: int = 1
    direct: bool = False  # They go to the result itself, not to an accumulator.
    in_stock_loop: bool = False  # Stock writes their kernel, in place of our template.


@dataclass(frozen=True)
class PrivateReplicas:
    reason: str
    replicas: int


@dataclass(frozen=True)
class Detour:
    """A plan that needs no ordering. A call takes it if its sizes lie in one of the regions."""

    plan: Atomics | PrivateReplicas
    regions: tuple[Region, ...]


@dataclass(frozen=True)
class Segments:
    reason: str
    large: bool
    tune: bool
    hoists_apart: bool  # Storing per-entry values in sorted order is worth a launch of its own.
    detour: Detour | None = None


@dataclass(frozen=True)
class TouchedRows:
    reason: str
    large: bool
    hoists_apart: bool
    tune: bool = False  # Tuning would copy the table.


@dataclass(frozen=True)
class Count:
    reason: str
    detour: Detour | None = None


@dataclass(frozen=True)
class Ranks:
    reason: str


@dataclass(frozen=True)
class Replay:
    reason: str


Ordered = Segments | Count | Ranks | Replay  # These read the ordering that their index shares.
Unordered = SingleLaunch | Atomics | PrivateReplicas | TouchedRows
InPlace = SingleLaunch | Atomics | TouchedRows
ScatterPlan = Ordered | Unordered


def plan_scatters(
    problems: Sequence[ScatterProblem], gpu: Gpu, settings: Settings, has_ordering: bool = False
) -> list[ScatterPlan]:
    """One plan for each problem. They have the same rows and entries, so one sort serves all."""
    alone = [_plan_unordered(problem, gpu, settings) for problem in problems]
    shared = [_plan_ordered(problem, gpu, settings) for problem in problems]
    savings = [
        _saving(*plans, gpu, settings) for plans in zip(problems, alone, shared, strict=True)
    ]
    sorting = 0 if has_ordering else estimates.sort(problems[0], gpu, settings)
    ordered = sum(max(saving, 0) for saving in savings) > sorting
    return [
        own if own and (saving <= 0 or not ordered or settings.strategy) else sharing
        for own, sharing, saving in zip(alone, shared, savings, strict=True)
    ]


def _saving(
    problem: ScatterProblem, own: Unordered | None, sharing: Ordered, gpu: Gpu, settings: Settings
) -> float:
    if not own:
        return math.inf
    if isinstance(own, PrivateReplicas):  # Its sizes alone have decided.
        return 0
    return _time(problem, own, gpu, settings) - _time(problem, sharing, gpu, settings)


def repays_one_pass(
    members: Sequence[ScatterProblem],
    sharing: Sequence[ScatterProblem],
    gpu: Gpu,
    settings: Settings,
) -> bool:
    """Whether the members of a softmax gain from an ordering. `sharing` are all of its index."""
    plans = plan_scatters(sharing, gpu, settings)
    is_ordered = any(isinstance(plan, Ordered) for plan in plans)
    if is_ordered or settings.takes_all or settings.deterministic:
        return True
    alone = dict(zip(sharing, plans, strict=True))
    widest = max(members, key=lambda problem: problem.width)
    one_pass = _time(widest, _plan_ordered(widest, gpu, settings), gpu, settings)
    apart = sum(_time(problem, alone[problem], gpu, settings) for problem in members)
    return estimates.sort(widest, gpu, settings) + one_pass < apart


def plan_in_place(
    problem: ScatterProblem, otherwise: ScatterPlan, is_input: bool, gpu: Gpu, settings: Settings
) -> InPlace | None:
    """The plan to use if the base may be overwritten, where that is better."""
    costs = gpu.costs
    # Accumulators would copy an input, which a later call may have far more rows of.
    may_grow = is_input and not problem.fixed_rows and _adds_directly(problem)
    if problem.fetches or (_repays_accumulators(problem, otherwise, gpu) and not may_grow):
        return None
    if isinstance(otherwise, Atomics) and otherwise.direct:
        return otherwise if problem.combiner == "sum" else None
    if isinstance(otherwise, TouchedRows) or getattr(otherwise, "in_place", False):
        return cast(InPlace, otherwise)
    if settings.strategy:
        return None
    # These would sum in another order than an update in place, so no size may choose between them.
    is_private = isinstance(otherwise, PrivateReplicas) or may_become_private(
        problem, gpu, settings
    )
    if is_private or (problem.only_counts and _order_matters(problem, settings)):
        return _plan_touched_rows(problem, gpu, settings) if is_input else None
    # Any other plan copies the table, which a later call may have few entries for.
    may_grow_sparse = is_input and not (problem.fixed_rows and problem.fixed_entries)
    if _adds_directly(problem) and not _order_matters(problem, settings):
        large = _is_large(problem, gpu, settings)
        tune = _tunes(problem, costs.tuned_atomic_elements, gpu, settings)
        plan = Atomics("the table is updated in place", large, tune, direct=True)
        plan = _in_best_loop(problem, plan, gpu, settings)
        # A new tensor is read and written once, and once more to be copied into an input.
        # Half of the first is free, since consumers would have read the table anyway.
        passes = 4 if is_input else 1
        copying = passes * problem.cells * problem.dtype.itemsize * costs.byte
        saved = copying + (1 + is_input) * estimates.launch(gpu, settings)
        sorting = isinstance(otherwise, Ordered) * estimates.sort(problem, gpu, settings)
        other = _time(problem, otherwise, gpu, settings) + sorting + saved
        return plan if may_grow_sparse or _time(problem, plan, gpu, settings) < other else None
    if is_input and isinstance(otherwise, SingleLaunch) and _pairs_entries(problem, gpu, settings):
        return replace(otherwise, in_place=True)
    is_large_table = settings.as_if_large or problem.cells >= costs.sparse_cells_in_place
    is_sparse = problem.rows >= costs.sparse_rows_per_entry_in_place * problem.entries
    may_be_large = is_large_table or not problem.fixed_rows
    if (is_large_table and is_sparse) or (may_be_large and may_grow_sparse):
        return _plan_touched_rows(problem, gpu, settings)
    return None


def plan_bags(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Segments | Refusal:
    """A long bag is not cut into pieces, because ATen does not share one out either."""
    is_small = problem.entries * problem.width < gpu.costs.bag_elements
    if is_small and not (settings.takes_all or settings.deterministic):
        return Refusal("it is too small to gain")
    reason = "its offsets order the entries"
    tune = _tunes(problem, gpu.costs.tuned_segment_elements, gpu, settings)
    return Segments(reason, large=True, tune=tune, hoists_apart=True)


def plan_ranges(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Segments:
    """The entries are read in turn, so nothing is gained by hoisting."""
    tune = _tunes(problem, gpu.costs.tuned_segment_elements, gpu, settings)
    return Segments("its segments are given", large=False, tune=tune, hoists_apart=False)


def pads_rows(problem: ScatterProblem, gpu: Gpu) -> bool:
    """Whether accumulators get a spare column, so that one vector atomic adds a whole row.

    Wider rows lose more to the padding's mask than they gain from whole vectors.
    """
    return gpu.has_vector_atomics and problem.width == ATOMIC_VECTOR - 1


def _plan_touched_rows(
    problem: ScatterProblem, gpu: Gpu, settings: Settings
) -> TouchedRows | SingleLaunch:
    reason = "few entries for a large table, so only their rows are visited"
    if _pairs_entries(problem, gpu, settings):
        return SingleLaunch(reason, in_place=True)
    return TouchedRows(
        reason, _is_large(problem, gpu, settings), _hoists_apart(problem, gpu, settings)
    )


def _plan_ordered(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Ordered:
    if problem.fetches:
        strategy = Ranks if problem.fetches == "ranks" else Replay
        return strategy("each entry must see those before it")
    if problem.only_counts and not problem.in_softmax:
        return Count("it counts the entries of an ordering")
    if problem.in_softmax:
        reason = "it is part of an edge softmax, which takes one pass"
    elif _order_matters(problem, settings):
        reason = "the order of the sum must repeat"
    elif problem.sums_in_stages:
        reason = "its sums are taken in stages, as in eager"
    elif problem.is_sorted:
        reason = "its index is sorted"
    else:
        reason = "ordering the entries costs less than atomics"
    large = _is_large(problem, gpu, settings)
    tune = _tunes(problem, gpu.costs.tuned_segment_elements, gpu, settings)
    return Segments(reason, large, tune, _hoists_apart(problem, gpu, settings))


def _plan_unordered(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Unordered | None:
    """The best plan that shares no sort, if there is one."""
    if problem.fetches or problem.in_softmax:
        return None
    plans = list[Unordered]()
    if _order_matters(problem, settings):
        are_few_bins = private_region(gpu, settings).holds(problem)
        if problem.is_fixed and are_few_bins and _may_be_private(problem, settings):
            return plan_private(gpu, settings)
        if problem.only_counts:  # A product rounds otherwise than a sum.
            return None
    elif may_use_atomics(problem):
        plans.append(_plan_atomics(problem, gpu, settings))
    if problem.fixed_output and _fits_one_launch(problem, gpu, settings):
        plans.append(SingleLaunch("each row has few entries to look through, in one launch"))
    is_direct = any(isinstance(plan, Atomics) and plan.direct for plan in plans)
    if _is_sparse(problem, gpu) and not (is_direct or may_become_private(problem, gpu, settings)):
        plans.append(_plan_touched_rows(problem, gpu, settings))

    if settings.strategy:
        plans = [plan for plan in plans if type(plan).__name__ == settings.strategy]
    elif settings.as_if_large:
        plans = [plan for plan in plans if not isinstance(plan, SingleLaunch)]
    return min(plans, key=lambda plan: _time(problem, plan, gpu, settings), default=None)


def _fits_one_launch(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    """Each row looks at every entry, so they may not grow. It sums in turn, unlike a hub."""
    most = gpu.costs.single_launch_entries
    most = min(most, HUB - 1) if _order_matters(problem, settings) else most
    return problem.fixed_entries and problem.batch_entries <= most


def _pairs_entries(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    """In place all entries form one batch, whose hub must not take longer than a sort would."""
    whole = replace(problem, batches=1)
    sorting = gpu.costs.radix_latency + estimates.launch(gpu, settings)
    is_quick = estimates.lone_hub(whole, gpu) <= sorting
    return (
        is_quick and _fits_one_launch(whole, gpu, settings) and settings.strategy != "TouchedRows"
    )


def _is_sparse(problem: ScatterProblem, gpu: Gpu) -> bool:
    has_few_entries = problem.rows >= gpu.costs.sparse_rows_per_entry * problem.entries
    return has_few_entries and problem.cells >= gpu.costs.sparse_cells


def _plan_atomics(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Atomics:
    large = _is_large(problem, gpu, settings)
    is_apart = problem.rows_contiguous or _is_sparse(problem, gpu) or not large
    may_be_direct = is_apart and (_adds_directly(problem) or _compares_directly(problem))
    is_replicated = large and (not may_be_direct or _repays_replicas(problem, gpu))
    replicas = _replicas(problem, gpu) if is_replicated else 1
    direct = may_be_direct and replicas == 1
    tune = _tunes(problem, gpu.costs.tuned_atomic_elements, gpu, settings)
    is_contended = replicas > gpu.costs.replicas_against_hubs
    reason = (
        "few, contended bins" if is_contended else "atomics cost less than ordering the entries"
    )
    return _in_best_loop(problem, Atomics(reason, large, tune, replicas, direct), gpu, settings)


def _in_best_loop(problem: ScatterProblem, plan: Atomics, gpu: Gpu, settings: Settings) -> Atomics:
    """Our template walks the columns in the output's order, and holds no reduction."""
    is_plain_sum = problem.combiner == "sum" and problem.include_self
    is_possible = is_plain_sum and problem.dtype != torch.bool and problem.width > 1
    is_large = problem.entries * problem.width >= gpu.costs.stock_loop_elements
    is_allowed = settings.stock_checks_indices and not settings.takes_all
    if not (is_allowed and is_possible and is_large) or plan.replicas > 1:
        return plan
    if problem.strided:
        reason = "its operands differ in layout, so its atomics run in stock's tiles"
    elif problem.beside_reduction and not plan.large:
        reason = "stock can run its atomics in one kernel with a reduction over the messages"
    else:
        return plan
    return replace(plan, reason=reason, in_stock_loop=True)


def _time(problem: ScatterProblem, plan: ScatterPlan, gpu: Gpu, settings: Settings) -> float:
    """The plan's time beyond a shared sort, and one reading and writing of the base."""
    launch = estimates.launch(gpu, settings)
    match plan:
        case SingleLaunch(in_place=True):
            return 2 * launch + estimates.segments(problem, gpu, rows=0)
        case SingleLaunch():
            return launch + estimates.single_launch(problem, gpu)
        case Atomics(direct=True):
            return 2 * launch + estimates.atomics(problem, gpu, replicas=0)
        case Atomics(replicas=replicas):
            return 3 * launch + estimates.atomics(problem, gpu, replicas)
        case Count():
            return launch
        case TouchedRows():
            sorting = estimates.sort(replace(problem, rows=problem.entries), gpu, settings, True)
            return 2 * launch + sorting + estimates.segments(problem, gpu, problem.entries)
        case _:
            return launch + estimates.segments(problem, gpu, problem.rows)


def plan_private(gpu: Gpu, settings: Settings) -> PrivateReplicas:
    """Each thread sums into a replica of its own, so the order of the sums is fixed."""
    replicas = WARP if settings.as_if_large else gpu.costs.private_replicas
    return PrivateReplicas("few bins, and the sums must repeat", replicas)


def private_region(gpu: Gpu, settings: Settings) -> Region:
    replicas = plan_private(gpu, settings).replicas
    fewest, most = (replicas * steps for steps in gpu.costs.private_steps)
    return Region(fewest, most, most_width=WARP - 1, most_cells=gpu.costs.private_cells)


def may_become_private(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    """Whether the sizes of a call must decide that."""
    is_too_large = problem.fixed_rows and problem.rows > gpu.costs.private_cells
    return not (problem.is_fixed or is_too_large) and _may_be_private(problem, settings)


def _may_be_private(problem: ScatterProblem, settings: Settings) -> bool:
    """It must not depend on the sizes of this compilation, but on those that are fixed it may."""
    is_narrow = not problem.fixed_width or problem.width < WARP
    is_usual = may_use_atomics(problem) and not problem.only_counts
    is_wanted = settings.strategy in (None, PrivateReplicas.__name__)
    return is_narrow and is_usual and is_wanted and _order_matters(problem, settings)


def _replicas(problem: ScatterProblem, gpu: Gpu) -> int:
    """Copies of the accumulator, which spread the requests for a popular row."""
    costs = gpu.costs
    if not problem.known_rows:
        return costs.most_shrinking_replicas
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
    most = costs.most_replicas if problem.fixed_output else costs.most_shrinking_replicas
    return floor_pow2(min(wanted, most, problem.useful_replicas(gpu)))


def _repays_replicas(problem: ScatterProblem, gpu: Gpu) -> bool:
    """Whether they are worth a launch more than stock takes, even if the index has no hub."""
    cells = problem.cells if problem.known_rows else gpu.costs.unknown_bins * problem.width
    is_contended = problem.entries >= gpu.costs.contended_entries_per_cell * cells
    hides_a_launch = problem.entries * problem.sectors >= gpu.costs.sectors_that_hide_a_launch
    return is_contended or hides_a_launch or _gains_from_layout(problem, gpu)


def _gains_from_layout(problem: ScatterProblem, gpu: Gpu) -> bool:
    """A row of accumulators takes one request where the result's row would take several."""
    costs = gpu.costs
    # Padding saves little for each entry, and costs a pass over the rows.
    is_dense = problem.entries >= costs.entries_per_row_that_repay_padding * problem.rows
    saves_requests = (pads_rows(problem, gpu) and is_dense) or not problem.rows_contiguous
    return saves_requests and problem.entries >= costs.entries_that_repay_a_layout


def _repays_accumulators(problem: ScatterProblem, plan: ScatterPlan, gpu: Gpu) -> bool:
    """Whether replicas or padding save more than the launches that fill and sum them."""
    fewest = 1 if _gains_from_layout(problem, gpu) else gpu.costs.replicas_worth_a_copy
    return isinstance(plan, Atomics) and plan.replicas > fewest


def _is_large(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    return settings.as_if_large or problem.entries >= gpu.costs.large_scatter_entries


def _tunes(problem: ScatterProblem, fewest_elements: int, gpu: Gpu, settings: Settings) -> bool:
    """Each tile must be compiled, which only a long kernel repays."""
    is_long = settings.as_if_large or problem.entries * problem.width >= fewest_elements
    return is_long and _is_large(problem, gpu, settings) and not settings.deterministic


def _hoists_apart(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    return problem.entries * gpu.costs.segment_entry >= estimates.launch(gpu, settings)


def _order_matters(problem: ScatterProblem, settings: Settings) -> bool:
    is_exact = not problem.dtype.is_floating_point or problem.combiner in ("amax", "amin")
    return settings.deterministic and not is_exact


def may_use_atomics(problem: ScatterProblem) -> bool:
    is_plain = not (problem.fetches or problem.in_softmax or problem.sums_in_stages)
    return is_plain and problem.has_atomic


def _compares_directly(problem: ScatterProblem) -> bool:
    is_extreme = problem.combiner in ("amax", "amin") and problem.include_self
    return is_extreme and problem.dtype == accumulator_type(problem.dtype)


def _adds_directly(problem: ScatterProblem) -> bool:
    is_plain_sum = problem.combiner == "sum" and problem.include_self
    return is_plain_sum and problem.dtype == accumulator_type(problem.dtype)
