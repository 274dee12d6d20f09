"""The sizes at which a dynamic graph should go round its ordering. Pure, like the plans."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

from ..hardware.targets import Gpu
from ..settings import Settings
from .atomic_plans import may_become_private, plan_private, private_region
from .plan import plan_scatters
from .plan_types import Atomics, Count, Detour, Ordered, ScatterPlan, Segments
from .problem import Region, ScatterProblem

_FACTORS = [2**bits for bits in range(1, 24)]  # by which a size may move
_ATOMICS = Atomics("at these sizes atomics cost less than an ordering", large=True, tune=False)


def plan_with_detours(
    problems: Sequence[ScatterProblem], gpu: Gpu, settings: Settings, has_ordering: bool = False
) -> list[ScatterPlan]:
    plans = plan_scatters(problems, gpu, settings, has_ordering)
    ordered = [one for one, plan in zip(problems, plans, strict=True) if isinstance(plan, Ordered)]
    if settings.deterministic:  # Whichever graph serves a call, its sizes must take the same way.
        private = Detour(plan_private(gpu, settings), (private_region(gpu, settings),))
        detours = {one: private for one in ordered if may_become_private(one, gpu, settings)}
    elif has_ordering or settings.strategy or not all(one.may_use_atomics for one in ordered):
        detours = {}  # Atomics gain only if they spare the sort.
    else:
        detours = _atomic_detours(ordered, gpu, settings)
    return [
        replace(plan, detour=detours.get(one)) if isinstance(plan, Segments | Count) else plan
        for one, plan in zip(problems, plans, strict=True)
    ]


def _atomic_detours(
    problems: Sequence[ScatterProblem], gpu: Gpu, settings: Settings
) -> dict[ScatterProblem, Detour]:
    """Each size that can change is moved by powers of two, until a sort would no longer pay."""

    def limit(change: Callable[[ScatterProblem, int], ScatterProblem]) -> int | None:
        for factor in _FACTORS:
            plans = plan_scatters([change(one, factor) for one in problems], gpu, settings)
            if not any(isinstance(plan, Ordered) for plan in plans):
                return factor
        return None

    if all(one.is_fixed for one in problems):
        return {}
    first, common = problems[0], []
    if not first.fixed_entries and (factor := limit(_with_fewer_entries)):
        common.append(Region(most_entries=first.entries // factor))
    if not first.fixed_rows and (factor := limit(_with_more_rows)):
        bits = math.ceil(math.log2(first.rows * factor / first.entries))
        common.append(Region(fewest_rows_per_entry=Fraction(2) ** bits))
    regions = dict.fromkeys(problems, tuple(common))
    changing = [one for one in regions if not one.fixed_width]
    if changing and (factor := limit(_narrower)):
        regions |= {one: (*common, Region(most_width=one.width // factor)) for one in changing}
    return {one: Detour(_ATOMICS, own) for one, own in regions.items() if own}


def _with_fewer_entries(problem: ScatterProblem, factor: int) -> ScatterProblem:
    rows = problem.rows if problem.fixed_rows else max(problem.rows // factor, 1)
    return replace(problem, entries=max(problem.entries // factor, 1), rows=rows)


def _with_more_rows(problem: ScatterProblem, factor: int) -> ScatterProblem:
    return replace(problem, rows=problem.rows * factor)


def _narrower(problem: ScatterProblem, factor: int) -> ScatterProblem:
    width = problem.width if problem.fixed_width else max(problem.width // factor, 1)
    return replace(problem, width=width)
