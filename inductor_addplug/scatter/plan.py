"""How to run the scatters that share an index. Pure: no tensor and no compiler is touched."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from ..hardware.targets import Gpu
from ..report import Refusal
from ..settings import Settings
from . import estimates
from .atomic_plans import (
    dense_detour,
    dense_region,
    in_best_loop,
    may_be_private,
    may_become_private,
    plan_atomics,
    plan_private,
    private_region,
    repays_accumulators,
)
from .plan_types import (
    Atomics,
    Count,
    InPlace,
    Ordered,
    PrivateReplicas,
    Ranks,
    Replay,
    ScatterPlan,
    Segments,
    SingleLaunch,
    TouchedRows,
    Unordered,
)
from .problem import ScatterProblem
from .sort.layout import HUB
from .thresholds import counts_as_large, counts_as_sparse, order_matters, tunes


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
    may_grow = is_input and not problem.fixed_rows and problem.adds_directly
    if problem.fetches or (repays_accumulators(problem, otherwise, gpu) and not may_grow):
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
    if is_private or (problem.only_counts and order_matters(problem, settings)):
        return _plan_touched_rows(problem, gpu, settings) if is_input else None
    # Any other plan copies the table, which a later call may have few entries for.
    may_grow_sparse = is_input and not (problem.fixed_rows and problem.fixed_entries)
    if problem.adds_directly and not order_matters(problem, settings):
        large = counts_as_large(problem, gpu, settings)
        tune = tunes(problem, costs.tuned_atomic_elements, gpu, settings)
        plan = Atomics("the table is updated in place", large, tune, direct=True)
        plan = in_best_loop(problem, plan, gpu, settings)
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
    is_sparse &= not (isinstance(otherwise, Atomics) and dense_region(gpu).holds(problem))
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
    tune = tunes(problem, gpu.costs.tuned_segment_elements, gpu, settings)
    return Segments(reason, large=True, tune=tune, hoists_apart=True)


def plan_ranges(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Segments:
    """The entries are read in turn, so nothing is gained by hoisting."""
    tune = tunes(problem, gpu.costs.tuned_segment_elements, gpu, settings)
    return Segments("its segments are given", large=False, tune=tune, hoists_apart=False)


def _plan_touched_rows(
    problem: ScatterProblem, gpu: Gpu, settings: Settings
) -> TouchedRows | SingleLaunch:
    reason = "few entries for a large table, so only their rows are visited"
    if _pairs_entries(problem, gpu, settings):
        return SingleLaunch(reason, in_place=True)
    large = counts_as_large(problem, gpu, settings)
    hoists_apart = _hoists_apart(problem, gpu, settings)
    return TouchedRows(reason, large, hoists_apart, detour=dense_detour(problem, gpu, settings))


def _plan_ordered(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Ordered:
    if problem.fetches:
        strategy = Ranks if problem.fetches == "ranks" else Replay
        return strategy("each entry must see those before it")
    if problem.only_counts and not problem.in_softmax:
        return Count("it counts the entries of an ordering")
    if problem.in_softmax:
        reason = "it is part of an edge softmax, which takes one pass"
    elif order_matters(problem, settings):
        reason = "the order of the sum must repeat"
    elif problem.sums_in_stages:
        reason = "its sums are taken in stages, as in eager"
    elif problem.is_sorted:
        reason = "its index is sorted"
    else:
        reason = "ordering the entries costs less than atomics"
    large = counts_as_large(problem, gpu, settings)
    tune = tunes(problem, gpu.costs.tuned_segment_elements, gpu, settings)
    return Segments(reason, large, tune, _hoists_apart(problem, gpu, settings))


def _plan_unordered(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Unordered | None:
    """The best plan that shares no sort, if there is one."""
    if problem.fetches or problem.in_softmax:
        return None
    plans = list[Unordered]()
    if order_matters(problem, settings):
        are_few_bins = private_region(gpu, settings).holds(problem)
        if problem.is_fixed and are_few_bins and may_be_private(problem, settings):
            return plan_private(gpu, settings)
        if problem.only_counts:  # A product rounds otherwise than a sum.
            return None
    elif problem.may_use_atomics:
        plans.append(plan_atomics(problem, gpu, settings))
    if problem.fixed_output and _fits_one_launch(problem, gpu, settings):
        plans.append(SingleLaunch("each row has few entries to look through, in one launch"))
    is_direct = any(isinstance(plan, Atomics) and plan.direct for plan in plans)
    if counts_as_sparse(problem, gpu) and not (
        is_direct or may_become_private(problem, gpu, settings)
    ):
        plans.append(_plan_touched_rows(problem, gpu, settings))

    if settings.strategy:
        plans = [plan for plan in plans if type(plan).__name__ == settings.strategy]
    elif settings.as_if_large:
        plans = [plan for plan in plans if not isinstance(plan, SingleLaunch)]
    return min(plans, key=lambda plan: _time(problem, plan, gpu, settings), default=None)


def _fits_one_launch(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    """Each row looks at every entry, so they may not grow. It sums in turn, unlike a hub."""
    most = gpu.costs.single_launch_entries
    most = min(most, HUB - 1) if order_matters(problem, settings) else most
    return problem.fixed_entries and problem.batch_entries <= most


def _pairs_entries(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    """In place all entries form one batch, whose hub must not take longer than a sort would."""
    whole = replace(problem, batches=1)
    sorting = gpu.costs.radix_latency + estimates.launch(gpu, settings)
    is_quick = estimates.lone_hub(whole, gpu) <= sorting
    return (
        is_quick and _fits_one_launch(whole, gpu, settings) and settings.strategy != "TouchedRows"
    )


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


def _hoists_apart(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    return problem.entries * gpu.costs.segment_entry >= estimates.launch(gpu, settings)
