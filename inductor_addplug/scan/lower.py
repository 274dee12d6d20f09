"""From a graph's scan nodes to plans, and from each plan to IR."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch.fx import Node

from .. import report
from ..inductor.buffers import emit, filled, pointwise, reader
from ..inductor.launch import Decision, Function, Launch, Pointer, Producer, Space, dense_layout
from ..inductor.sizes import Digits, Expr, ceil_div, is_empty, product, unfold
from ..inductor.stock_scan import UnsplitScan
from ..inductor.twins import Lowered, retarget
from ..nodes import ancestors, value
from ..report import Refusal
from ..settings import Settings
from ..target import Target
from ..tiles import Config
from .monoids import Monoid, monoid_of, side_by_side
from .plan import ScanPlan, plan_scan
from .problem import ScanSite, problem_of
from .spellings import EXTREMES, read

_MOST_SHARED_WORDS = 4  # beyond this, registers cost more than a launch


def claim(nodes: Sequence[Node], target: Target, settings: Settings) -> None:
    waiting = []
    for node in nodes:
        site = read(node)
        if isinstance(site, Refusal):
            report.record(node, None, site.reason)
        elif not site.shape or is_empty(site.shape) or str(site.shape[site.axis]) == "1":
            report.record(node, None, "there is nothing to combine, so the result is a copy")
            _retarget([site], _copy)
        elif isinstance(plan := plan_scan(problem_of([site]), target, settings), Refusal):
            report.record(node, None, plan.reason)
            _retarget([site], _leave_to_stock)
        else:
            waiting.append(site)

    while waiting:
        group = _take_group(waiting)
        plan = plan_scan(problem_of(group), target, settings)
        assert isinstance(plan, ScanPlan)
        _retarget(group, functools.partial(_launch, plan))


def _take_group(waiting: list[ScanSite]) -> list[ScanSite]:
    """The first scan, and others of its geometry that neither feed it nor need it."""
    group = [waiting.pop(0)]
    for site in list(waiting):
        if site.geometry != group[0].geometry:
            continue
        if problem_of([*group, site]).words <= _MOST_SHARED_WORDS and not any(
            other.node in ancestors(site.node) or site.node in ancestors(other.node)
            for other in group
        ):
            group.append(site)
            waiting[:] = [other for other in waiting if other is not site]
    return group


def _together(*operands: Any) -> None:
    raise NotImplementedError("scans that share a launch exist only to be lowered")


def _retarget(sites: Sequence[ScanSite], build: Any) -> None:
    """`build(sites, monoid)` makes the outputs of all the sites, in order."""
    calls = [(site.node.target, site.node.args) for site in sites]

    def lower(lowered: Lowered) -> list[Any]:
        monoids = [monoid_of(site, op, lowered(args)) for site, (op, args) in zip(sites, calls, strict=True)]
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
        shared = graph.call_function(_together, tuple(args for _, args in calls))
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


def _launch(plan: ScanPlan, sites: Sequence[ScanSite], monoid: Monoid) -> list[ir.TensorBox]:
    """A reversed site is run as `flip(scan from the far end(flip(x)))`: the flips then cancel."""
    site, values = sites[0], monoid.values
    shape, device = ir.convert_shape_to_inductor(site.shape), site.outputs[0].device
    place = site.order.index(site.axis)
    lane_axes = [axis for axis in site.order if axis != site.axis]
    lane_extents = [shape[axis] for axis in lane_axes]
    outer, inner = product(lane_extents[:place]), product(lane_extents[place:])
    lanes, length = outer * inner, shape[site.axis]

    def mirrored(step: Expr) -> Expr:
        return length - 1 - step if site.reverse else step

    def producer(load: Any, dtype: torch.dtype) -> Producer:
        def load_at(lane: Expr, step: Expr) -> Any:
            before, after = unfold(lane, [outer, inner])
            coordinates = unfold(before, lane_extents[:place]) + unfold(after, lane_extents[place:])
            point = dict(zip(lane_axes, coordinates, strict=True)) | {site.axis: mirrored(step)}
            return load(*(point[axis] for axis in range(len(shape))))

        return Producer(load_at, [lanes, length], dtype)

    def digits(lane: Expr, step: Expr) -> Digits:
        before, after = unfold(lane, [outer, inner])
        return [(before, outer), (step, length), (after, inner)]

    def tiles_along(config: Config) -> Expr:
        steps = config.get("STEPS") or config["STRIPS"] * plan.depth
        return ceil_div(length, steps) if plan.split else 1

    words = [(n, half) for n, value in enumerate(values) for half in range(value.dtype.itemsize // 4)]
    sizes, updates = {"lanes": lanes, "length": length, "DEPTH": plan.depth}, {}
    if plan.split:
        sizes["slots"] = tiles_along(min(plan.tiles(0), key=_tile_length))
        cells = 1 + len(words) * sizes["slots"] * lanes
        updates["board"] = Pointer(filled(0, cells, torch.int64, device))
    launch = Launch(
        plan.template,
        configs=plan.tiles,
        programs=lambda config: ceil_div(lanes, config["LANES"]) * tiles_along(config),
        sizes=sizes,
        options={
            "dtypes": [value.dtype for value in values],
            "outputs": [number for number, value in enumerate(values) if value.output],
            "words": words,
            "commutes": monoid.commutes,
            "reverse": site.reverse,
            "depth": plan.depth,
        },
        producers={"inputs": [producer(value.load, value.dtype) for value in values]},
        functions=_functions(monoid),
        updates=updates,
        results=[dense_layout(device, v.output, shape, site.order) for v in values if v.output],
        space=Space([lanes, length], digits),
        aligned=[length if inner == 1 else inner],
        decisions=[Decision(member.node, plan.reason) for member in sites],
    )

    def flipped(result: ir.TensorBox) -> ir.TensorBox:
        read_result, axis = reader(result), site.axis
        return pointwise(
            lambda *at: read_result(*at[:axis], mirrored(at[axis]), *at[axis + 1 :]),
            shape,
            result.get_dtype(),
            device,
        )

    return [flipped(result) if site.reverse else result for result in emit(launch, device)]


def _tile_length(config: Config) -> int:
    return config.get("STEPS") or config["STRIPS"]


def _functions(monoid: Monoid) -> dict[str, Function]:
    dtypes, count = [value.dtype for value in monoid.values], len(monoid.values)

    def identity() -> tuple[Any, ...]:
        return tuple(ops.constant(value.identity, value.dtype) for value in monoid.values)

    def combine(*states: Any) -> tuple[Any, ...]:
        return tuple(monoid.combine(states[:count], states[count:]))

    def combine_lagging(*states: Any) -> tuple[Any, ...]:
        """On pairs of (all before the last element, the last), which makes a scan exclusive."""
        before, last, then_before, then_last = (states[i * count :][:count] for i in range(4))
        return (*monoid.combine(monoid.combine(before, last), then_before), *then_last)

    return {
        "identity": Function(identity, []),
        "combine": Function(combine, dtypes * 2),
        "combine_lagging": Function(combine_lagging, dtypes * 4),
    }
