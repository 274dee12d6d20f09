"""From a graph's scan nodes to plans, and from each plan to IR."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._inductor import inductor_prims, ir, lowering
from torch._ops import HigherOrderOperator
from torch.fx import Node

from .. import report
from ..graph.nodes import ancestors, context_of, reached, value
from ..graph.shapes import is_empty
from ..hardware.targets import Gpu, is_batch_invariant
from ..inductor.buffers import pointwise
from ..inductor.retarget import Lowered, obstacle, retarget
from ..passes.closures import simplify_function
from ..passes.exclusive_scans import absorb_shifts, inline_concatenations
from ..report import Refusal
from ..settings import Settings
from ..sites.scan import EXTREMES, read
from ..workarounds.unsplit_scan import UnsplitScan
from .launches import launch_scan
from .monoids import Monoid, monoid_of, side_by_side
from .plan import ScanPlan, plan_scan
from .problem import ScanSite, problem_of

_MOST_SHARED_WORDS = 6  # beyond this, registers cost more than a launch
# Inductor's own random numbers are pure functions of a seed.
_SEEDED_DRAWS = (inductor_prims.lookup_seed, inductor_prims.random, inductor_prims.randint)


def claim(nodes: Sequence[Node], target: Gpu, settings: Settings) -> None:
    taken = []
    for node in nodes:
        site = read(node)
        if refusal := site if isinstance(site, Refusal) else obstacle(node):
            report.record(node, None, refusal.reason)
        else:
            taken.append(absorb_shifts(node))
    for node in taken:
        inline_concatenations(node)
        if node.target is associative_scan_op:
            simplify_function(node)

    waiting = []
    for node in sorted(taken):
        site = read(node)
        assert isinstance(site, ScanSite)
        if not site.shape or is_empty(site.shape) or str(site.shape[site.axis]) == "1":
            report.record(node, None, "there is nothing to combine, so the result is a copy")
            _retarget([site], _copy)
        elif is_batch_invariant() and problem_of([site]).order_sensitive:
            report.record(node, None, "batch_invariant is set, and our tiles follow the batch size")
            _retarget([site], _leave_to_stock)
        elif isinstance(plan := plan_scan(problem_of([site]), target, settings), Refusal):
            report.record(node, None, plan.reason)
            _retarget([site], _leave_to_stock)
        else:
            waiting.append(site)

    def plan_of(group: Sequence[ScanSite]) -> ScanPlan | None:
        problem = problem_of(group)
        plan = plan_scan(problem, target, settings)
        fits = len(group) == 1 or problem.words <= _MOST_SHARED_WORDS
        return plan if fits and isinstance(plan, ScanPlan) else None

    while waiting:
        group = _take_group(waiting, plan_of)
        shared = plan_of(group)
        assert shared is not None
        _retarget(group, functools.partial(launch_scan, shared))


def _take_group(waiting: list[ScanSite], plan_of: Callable[..., Any]) -> list[ScanSite]:
    """The first scan, and others of its geometry that neither feed it nor need it."""
    group = [first := waiting.pop(0)]
    related, movable = _lineage(first.node), _between_side_effects(first.node)
    for site in list(waiting):
        if site.node in related or site.node not in movable or site.geometry != first.geometry:
            continue
        if context_of(site.node) == context_of(first.node) and plan_of([*group, site]):
            group.append(site)
            related |= _lineage(site.node)
            waiting[:] = [other for other in waiting if other is not site]
    return group


def _between_side_effects(node: Node) -> set[Node]:
    """The nodes that follow this one before the next side effect, such as a random draw.

    Grouping delays whatever needs the earlier scan, which is harmless only among these.
    """
    following = set()
    while (node := node.next).op != "output" and not _has_side_effect(node):
        following.add(node)
    return following


def _has_side_effect(node: Node) -> bool:
    if node.op != "call_function" or node.target in _SEEDED_DRAWS:
        return False
    is_collective = "c10d" in getattr(node.target, "namespace", "")
    return (
        is_collective
        or node.is_impure()
        or (
            isinstance(node.target, HigherOrderOperator)
            and (node.target is not associative_scan_op)
        )
    )


def _lineage(node: Node) -> set[Node]:
    """All that the node needs, and all that needs it."""
    return ancestors(node).union(reached(node.users, lambda later: later.users))


def _together(*calls: Any) -> list[Any]:
    return [op(*args, **kwargs) for op, args, kwargs in calls]


def _retarget(sites: Sequence[ScanSite], build: Any) -> None:
    """`build(sites, monoid)` makes the outputs of all the sites, in order."""
    calls = [(site.node.target, site.node.args) for site in sites]

    def lower(lowered: Lowered) -> list[Any]:
        monoids = [
            monoid_of(site, op, lowered(args))
            for site, (op, args) in zip(sites, calls, strict=True)
        ]
        outputs = iter(build(sites, side_by_side(monoids)))
        results: list[Any] = []
        for site, (op, _) in zip(sites, calls, strict=True):
            own = [next(outputs) for _ in site.outputs]
            is_single = isinstance(value(site.node), torch.Tensor)
            results.append(own[0] if is_single else (*own, None)[:2] if op in EXTREMES else own)
        return results

    if len(sites) == 1:
        retarget(sites[0].node, lambda lowered: lower(lowered)[0])
        return
    # Inductor sorts the graph after our pass, which moves this node below all its inputs.
    graph = sites[0].node.graph
    with graph.inserting_before(sites[0].node):
        shared = graph.call_function(
            _together, tuple((s.node.target, s.node.args, s.node.kwargs) for s in sites)
        )
    shared.meta = sites[0].node.meta | {"val": [value(site.node) for site in sites]}
    retarget(shared, lower)
    for number, site in enumerate(sites):
        site.node.target, site.node.args, site.node.kwargs = operator.getitem, (shared, number), {}


def _copy(sites: Sequence[ScanSite], monoid: Monoid) -> list[ir.TensorBox]:
    shape, device = ir.convert_shape_to_inductor(sites[0].shape), sites[0].outputs[0].device
    return [
        lowering.to_dtype(pointwise(value.load, shape, value.dtype, device), value.output)
        for value in monoid.values
        if value.output
    ]


def _leave_to_stock(sites: Sequence[ScanSite], monoid: Monoid) -> list[ir.TensorBox]:
    results = UnsplitScan.create(
        device=sites[0].outputs[0].device,
        dtypes=tuple(value.dtype for value in monoid.values),
        inner_fns=tuple(lambda at, load=value.load: load(*at) for value in monoid.values),
        size=ir.convert_shape_to_inductor(sites[0].shape),
        axis=sites[0].axis,
        combine_fn=lambda earlier, later: tuple(monoid.combine(earlier, later)),
    )
    pairs = zip(results, monoid.values, strict=True)
    return [lowering.to_dtype(result, value.output) for result, value in pairs if value.output]
