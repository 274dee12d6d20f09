"""From a graph's scan sites to plans, and from each plan to IR."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._inductor import ir, lowering

from .. import library, report
from ..graph.nodes import value
from ..hardware.targets import Gpu
from ..inductor.arithmetic import INDUCTOR
from ..inductor.buffers import pointwise
from ..inductor.retarget import Lowered, retarget
from ..monoids import Monoid
from ..passes.closures import simplify_function
from ..passes.exclusive_scans import absorb_shifts
from ..passes.scan_arguments import spell_out_direction, spell_out_lag
from ..passes.siblings import group_siblings, merge_calls
from ..report import Refusal
from ..settings import Settings
from ..sites.scan import ScanSite, read
from ..workarounds.split_scan import UnsplitScan
from .concatenations import inline_concatenations
from .launches import launch_scan
from .plan import ScanPlan, plan_scan, stock_copes
from .problem import problem_of
from .states import ScanInput, state_of
from .summed.choosing import claim_round_trips, claim_walk

# It makes the outputs of all the sites, in order.
Build = Callable[[Sequence[ScanSite], Monoid, Sequence[ScanInput]], list[ir.TensorBox]]


def claim(sites: Sequence[ScanSite], gpu: Gpu, settings: Settings) -> None:
    def plan_of(group: Sequence[ScanSite]) -> Sequence[ScanPlan] | Refusal:
        return plan_scan(problem_of(group), gpu, settings)

    def fits(group: Sequence[ScanSite]) -> bool:
        if group[-1].geometry != group[0].geometry:
            return False
        is_light = problem_of(group).words <= gpu.costs.shared_scan_words
        return is_light and not isinstance(plan_of(group), Refusal)

    taken = []
    for site in _normalised(claim_round_trips(sites, gpu, settings)):
        if not site.has_steps:
            report.record(site.node, None, "there is nothing to combine, so the result is a copy")
            _retarget([site], _copy)
        elif settings.batch_invariant and problem_of([site]).order_sensitive:
            reason = "batch_invariant is set, and our tiles follow the batch size"
            report.record(site.node, None, reason)
            _retarget([site], _leave_to_stock)
        elif claim_walk(site, gpu, settings):
            continue
        elif isinstance(refusal := plan_of([site := _laid_out(site, gpu)]), Refusal):
            report.record(site.node, None, refusal.reason)
            _retarget([site], _leave_to_stock)
        else:
            taken.append(site)
    for group in group_siblings(taken, fits):
        plans = plan_of(group)
        assert not isinstance(plans, Refusal)
        _retarget(group, functools.partial(launch_scan, plans))


def _laid_out(site: ScanSite, gpu: Gpu) -> ScanSite:
    """Where stock is slow anyway, a scan along memory and a copy beat a scan that transposes."""
    copied = site.as_copied()
    return copied if stock_copes(problem_of([copied]), gpu) else site


def _normalised(sites: Sequence[ScanSite]) -> list[ScanSite]:
    """The sites as forward scans, with all that can be fused into their loads moved there."""
    nodes = []
    for node in (site.node for site in sites):
        if node.target is library.scan:
            spell_out_lag(node)
            node = spell_out_direction(node)
        nodes.append(absorb_shifts(node))
    for site, node in zip(sites, nodes, strict=True):
        inline_concatenations(node)
        if site.function:
            simplify_function(node)
    return [cast(ScanSite, read(node)) for node in sorted(nodes)]


def _retarget(sites: Sequence[ScanSite], build: Build) -> None:
    def lower(lowered: Lowered) -> list[Any]:
        outputs = iter(build(sites, *state_of(sites, lowered)))
        results = []
        for site in sites:
            own, fake = [next(outputs) for _ in site.outputs], value(site.node)
            if isinstance(fake, torch.Tensor):
                results.append(own[0])
            else:  # The indices of a `cummax` may be unused.
                results.append(own + [None] * (len(fake) - len(own)))
        return results

    if len(sites) == 1:
        retarget(sites[0].node, lambda lowered: lower(lowered)[0])
        return
    retarget(merge_calls([site.node for site in sites]), lower)


def _copy(sites: Sequence[ScanSite], _: Monoid, inputs: Sequence[ScanInput]) -> list[ir.TensorBox]:
    shape, device = ir.convert_shape_to_inductor(sites[0].shape), sites[0].outputs[0].device
    return [
        lowering.to_dtype(pointwise(load, shape, dtype, device), output)
        for load, dtype, output in inputs
        if output
    ]


def _leave_to_stock(
    sites: Sequence[ScanSite], monoid: Monoid, inputs: Sequence[ScanInput]
) -> list[ir.TensorBox]:
    """Stock's scan kernel with our monoid, which keeps the guarantees on types and accuracy."""
    results = UnsplitScan.create(
        device=sites[0].outputs[0].device,
        dtypes=monoid.dtypes,
        inner_fns=tuple(lambda at, load=one.load: load(*at) for one in inputs),
        size=ir.convert_shape_to_inductor(sites[0].shape),
        axis=sites[0].axis,
        combine_fn=lambda earlier, later: tuple(monoid.combine(INDUCTOR, earlier, later)),
    )
    pairs = zip(results, inputs, strict=True)
    return [lowering.to_dtype(result, one.output) for result, one in pairs if one.output]
