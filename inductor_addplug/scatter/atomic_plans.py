"""The plans that add into memory: by atomics, or into private replicas. Pure, like all plans."""

from dataclasses import replace

import torch

from ..hardware.targets import SECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import floor_pow2
from ..settings import Settings
from .plan_types import Atomics, Detour, PrivateReplicas, ScatterPlan
from .problem import Region, ScatterProblem
from .thresholds import counts_as_large, counts_as_sparse, order_matters, tunes

ATOMIC_VECTOR = 4  # A vector atomic adds so many float32 values.


def plan_atomics(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Atomics:
    large = counts_as_large(problem, gpu, settings)
    is_apart = problem.rows_contiguous or counts_as_sparse(problem, gpu) or not large
    may_be_direct = is_apart and (problem.adds_directly or problem.compares_directly)
    is_replicated = large and (not may_be_direct or _repays_replicas(problem, gpu))
    replicas = _replicas(problem, gpu) if is_replicated else 1
    direct = may_be_direct and replicas == 1
    tune = tunes(problem, gpu.costs.tuned_atomic_elements, gpu, settings)
    is_contended = replicas > gpu.costs.replicas_against_hubs
    reason = (
        "few, contended bins" if is_contended else "atomics cost less than ordering the entries"
    )
    return in_best_loop(problem, Atomics(reason, large, tune, replicas, direct), gpu, settings)


def dense_region(gpu: Gpu) -> Region:
    """The calls that send a table so many narrow entries that its rows are best all visited."""
    costs = gpu.costs
    return Region(most_width=costs.dense_width, most_cells_per_entry=costs.dense_cells_per_entry)


def dense_detour(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> Detour | None:
    is_allowed = problem.may_use_atomics and not order_matters(problem, settings)
    if problem.is_fixed or settings.strategy or not is_allowed:
        return None
    # An output that cannot shrink is too large to be contended.
    replicas = 1 if problem.fixed_output else gpu.costs.replicas_of_growing_rows
    reason = "at these sizes atomics cost less than a sort"
    plan = Atomics(reason, large=True, tune=False, replicas=replicas)
    return Detour(plan, (dense_region(gpu),))


def in_best_loop(problem: ScatterProblem, plan: Atomics, gpu: Gpu, settings: Settings) -> Atomics:
    """Our template walks the columns in the output's order, and holds no reduction."""
    is_possible = problem.is_plain_sum and problem.dtype != torch.bool and problem.width > 1
    is_large = problem.entries * problem.width >= gpu.costs.stock_loop_elements
    is_allowed = settings.stock_checks_indices and not settings.takes_all
    if not (is_allowed and is_possible and is_large) or plan.replicas > 1:
        return plan
    # Atomics on integers are so slow at a hub that our merging of runs outweighs a second reading.
    gains_from_fusion = problem.dtype.is_floating_point and not plan.large
    if problem.strided:
        reason = "its operands differ in layout, so its atomics run in stock's tiles"
    elif problem.beside_reduction and gains_from_fusion:
        reason = "stock can run its atomics in one kernel with a reduction over the messages"
    else:
        return plan
    return replace(plan, reason=reason, in_stock_loop=True)


def pads_rows(problem: ScatterProblem, gpu: Gpu) -> bool:
    """Whether accumulators get a spare column, so that one vector atomic adds a whole row.

    Wider rows lose more to the padding's mask than they gain from whole vectors.
    """
    return gpu.has_vector_atomics and problem.width == ATOMIC_VECTOR - 1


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
    is_one_sector = SECTOR_BYTES // 2 <= row_bytes <= SECTOR_BYTES and not problem.adds_directly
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


def repays_accumulators(problem: ScatterProblem, plan: ScatterPlan, gpu: Gpu) -> bool:
    """Whether replicas or padding save more than the launches that fill and sum them."""
    fewest = 1 if _gains_from_layout(problem, gpu) else gpu.costs.replicas_worth_a_copy
    return isinstance(plan, Atomics) and plan.replicas > fewest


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
    return not (problem.is_fixed or is_too_large) and may_be_private(problem, settings)


def may_be_private(problem: ScatterProblem, settings: Settings) -> bool:
    """It must not depend on the sizes of this compilation, but on those that are fixed it may."""
    is_narrow = not problem.fixed_width or problem.width < WARP
    is_usual = problem.may_use_atomics and not problem.only_counts
    is_wanted = settings.strategy in (None, PrivateReplicas.__name__)
    return is_narrow and is_usual and is_wanted and order_matters(problem, settings)
