"""Scans. The frame is the scanned tensor's, and a flip round the scan is a backward dim_map."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg

from .. import library
from ..graph import building
from ..graph.nodes import accumulator_type, arguments, value
from ..graph.shapes import is_below, is_one, memory_order
from ..hardware.targets import Ascend
from ..passes.closures import function_of, used_closure
from ..report import Refusal
from ..scan.problem import ScanSite
from ..settings import Settings
from ..sites import scan as spellings
from ..sites.scan import COMBINES
from .expressions import Code, Value, evaluate, is_expressible
from .fusion import FusionGroup, constant_of
from .spec import KernelSpec, Operand, Stage, axis_of

aten = torch.ops.aten

State = Sequence[Value]
Join = Callable[[Code, State, State], State]  # the earlier state, then the later

_JOINS = {
    "sum": "add",
    "prod": "mul",
    "max": "maximum",
    "min": "minimum",
    "logsumexp": "logaddexp",
}


def claim(node: Node, chip: Ascend, settings: Settings) -> Refusal | None:
    site = spellings.read(node)
    if isinstance(site, Refusal):
        return site
    if node.target is associative_scan_op:
        if any(isinstance(value(outside), torch.Tensor) for outside in used_closure(node)):
            _spell_out_by_doubling(node)
            return Refusal("its function closes over a tensor, so it runs as pointwise passes")
        for inner in function_of(node).graph.nodes:
            if inner.op == "call_function" and not _is_pointwise(inner):
                _spell_out_by_doubling(node)
                return Refusal(
                    f"we cannot write its {inner.target}, so it runs as pointwise passes"
                )
    if node.target is library.scan and node.args[6]:
        _spell_out_lag(node)

    shape, axis = site.shape or (1,), site.axis
    long = [a for a in memory_order(site.outputs[0]) if not is_one(shape[a])]
    is_along = long[-1:] == [axis]
    # A tile needs the axis that is fastest in memory, and the fastest of the lanes.
    scalar_axes = set(range(len(shape))) - {*long[-1:], *[a for a in long if a != axis][-1:]}
    group, spec, is_sum = _build(site, chip, scalar_axes, flippable=axis)
    if is_along and not _runs_one_way(spec, axis):  # it could not be tiled, so the flips stay out
        group, spec, is_sum = _build(site, chip, scalar_axes, flippable=None)
    if is_sum and is_along:
        group.commit(
            replace(spec, template="sum_tiles"), shape, "its steps are neighbours in memory"
        )
    else:
        group.commit(spec, shape, "a tile of lanes takes one step at a time")
    return None


def _build(
    site: ScanSite, chip: Ascend, scalar_axes: set[int], flippable: int | None
) -> tuple[FusionGroup, KernelSpec, bool]:
    node, axis, frame = site.node, site.axis, range(len(site.shape) or 1)
    is_single = isinstance(value(node), torch.Tensor)
    numbers = {node: 0} if is_single else {user: user.args[1] for user in node.users}
    group = FusionGroup(node, dict.fromkeys(numbers, frame), scalar_axes, flippable=flippable)
    before, between, after = Code("step"), Code("joined"), Code("value")
    values, join, is_sum = _monoid(site, lambda source: group.read(before, source, frame), before)
    states = [accumulator_type(v.dtype) for v in values]

    def named(code: Code, prefix: str) -> State:
        held = [Value(f"{prefix}{number}", dtype) for number, dtype in enumerate(states)]
        if node.target is not associative_scan_op and values[0].dtype != torch.bool:
            return held  # narrow integers wrap back to the same value at the end
        return [code.convert(state, v.dtype) for state, v in zip(held, values, strict=True)]

    def widened(code: Code, results: State) -> Stage:
        return code.stage([code.convert(*pair) for pair in zip(results, states, strict=True)])

    for result, number in numbers.items():
        state = Value(f"state{number}", states[number])
        group.define(after, result, after.convert(state, value(result).dtype))
    spec = KernelSpec(
        "scan_steps",
        chip,
        before=widened(before, values),
        join=widened(between, join(between, named(between, "state"), named(between, "next"))),
        after=group.storing(after),
        states=states,
        walked=[axis],
    )
    is_reversed = node.target is library.scan and node.args[5]
    return group, _reversed(spec, axis) if is_reversed else spec, is_sum


def _monoid(site: ScanSite, read: Callable[[Any], Value], code: Code) -> tuple[State, Join, bool]:
    """The values that enter at each step, how two states join, and whether that is a plain sum."""
    node, dtype = site.node, site.outputs[0].dtype
    if node.target is associative_scan_op:
        return list(map(read, node.args[1])), _by_function(function_of(node).graph), False
    x = read(node.args[0])
    x = x if x.dtype == dtype else code.cast(x, dtype)
    given = arguments(node)
    combine = given.get("combine") or COMBINES[node.target]
    values, join = [x], _named(combine)
    if len(site.outputs) == 2:
        fits = not site.shape or is_below(site.shape[site.axis], 2**31)
        position = Operand(None, torch.int32 if fits else torch.int64, [site.axis])
        values, join = [x, code.load(position)], _extreme_and_place(combine)
    if given.get("gate") is not None:
        values, join = [x, read(given["gate"])], _recurrence
    if given.get("starts") is not None:
        values, join = [*values, read(given["starts"])], _restarting(join)
    return values, join, combine == "sum" and len(values) == 1 and dtype != torch.bool


def _named(combine: str) -> Join:
    return lambda code, a, b: [code.apply(_JOINS[combine], a[0].dtype, a[0], b[0])]


def _recurrence(code: Code, earlier: State, later: State) -> State:
    dtype = earlier[0].dtype
    is_zero = code.apply("eq", dtype, earlier[0], 0)
    overflowed = code.apply("eq", dtype, code.apply("abs", dtype, later[1]), math.inf)
    total = code.apply("fma", dtype, earlier[0], later[1], later[0])
    stays_out = code.apply("logical_and", torch.bool, is_zero, overflowed)
    total = code.where(stays_out, dtype, later[0], total)
    return [total, code.apply("mul", dtype, earlier[1], later[1])]


def _restarting(join: Join) -> Join:
    def join_segments(code: Code, earlier: State, later: State) -> State:
        restarts = code.convert(later[-1], torch.bool)
        pairs = zip(later[:-1], join(code, earlier[:-1], later[:-1]), strict=True)
        state = [code.where(restarts, own.dtype, own, both) for own, both in pairs]
        return [*state, code.apply("maximum", later[-1].dtype, earlier[-1], later[-1])]

    return join_segments


def _extreme_and_place(extreme: str) -> Join:
    """As in eager, the later of two equals wins, and a NaN beats all but a later NaN."""

    def join(code: Code, earlier: State, later: State) -> State:
        dtype = later[0].dtype
        wins = code.apply("ge" if extreme == "max" else "le", dtype, later[0], earlier[0])
        if dtype.is_floating_point:
            wins = code.apply("logical_or", torch.bool, wins, code.apply("isnan", dtype, later[0]))
        return [code.where(wins, b.dtype, b, a) for a, b in zip(earlier, later, strict=True)]

    return join


def _is_pointwise(node: Node) -> bool:
    is_constant = constant_of(node) is not None
    if is_constant or node.target is aten.expand.default or node.target is aten.alias.default:
        return True
    return is_expressible(node) and all(
        isinstance(value(source), torch.Tensor) for source in node.all_input_nodes
    )


def _by_function(function: Graph) -> Join:
    def join(code: Code, earlier: State, later: State) -> State:
        # Dynamic sizes arrive as further arguments, which a pointwise function never reads.
        known = dict(zip(function.find_nodes(op="placeholder"), [*earlier, *later], strict=False))

        def read(argument: Any) -> Any:
            return known[argument] if isinstance(argument, Node) else argument

        for node in function.nodes:
            if (number := constant_of(node)) is not None:
                known[node] = code.cast(number, value(node).dtype)
            elif is_expressible(node):
                known[node] = evaluate(code, node, read)
            elif node.op == "call_function":
                known[node] = read(node.args[0])
        return list(map(read, function.output_node().args[0]))

    return join


def _spell_out_by_doubling(node: Node) -> None:
    """torch_npu has no kernel for a scan by a function either."""
    function, (xs, sizes) = function_of(node), node.args[1:]

    def by_doubling(*given: Any) -> list[torch.Tensor]:
        def join(earlier: list[torch.Tensor], later: list[torch.Tensor]) -> list[torch.Tensor]:
            return list(function(*earlier, *later, *given[len(xs) :]))

        results = library.scan_by_doubling(join, [x.clone() for x in given[: len(xs)]], 0)
        return list(map(_laid_out_like, results, value(node)))

    with V.fake_mode:
        traced = fwd_only(by_doubling, map_arg([*xs, *sizes], value)).graph
    given = dict(zip(traced.find_nodes(op="placeholder"), [*xs, *sizes], strict=True))
    for inner in traced.nodes:
        building.inherit_marks(inner, node)
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(traced, given)
    for user in list(node.users):
        building.replace(user, results[user.args[1]])
    node.graph.erase_node(node)


def _laid_out_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    order = memory_order(model)
    return tensor.permute(order).contiguous().permute([order.index(a) for a in range(model.ndim)])


def _spell_out_lag(node: Node) -> None:
    """Moves the gates and the starts one step on, so that each step reads its own."""
    axis, reverse = node.args[1], node.args[5]
    padding = [0, 0] * (value(node).ndim - 1 - axis) + [int(not reverse), int(reverse)]
    cut = (1, None) if reverse else (0, -1)
    for position in (3, 4):
        if (lagging := node.args[position]) is not None:
            padded = building.call(node, node, aten.constant_pad_nd.default, lagging, padding, 0)
            node.update_arg(
                position, building.call(node, node, aten.slice.Tensor, padded, axis, *cut)
            )
    node.update_arg(6, False)


def _reversed(spec: KernelSpec, axis: int) -> KernelSpec:
    def mirrored(operand: Operand) -> Operand:
        dim_map = [~at if at is not None and axis_of(at) == axis else at for at in operand.dim_map]
        indexed_dims = [replace(pick, index=mirrored(pick.index)) for pick in operand.indexed_dims]
        return replace(operand, dim_map=dim_map, indexed_dims=indexed_dims)

    def mirror(stage: Stage) -> Stage:
        loads, stores = ([(n, mirrored(o)) for n, o in own] for own in (stage.loads, stage.stores))
        return replace(stage, loads=loads, stores=stores)

    return replace(spec, before=mirror(spec.before), after=mirror(spec.after))


def _runs_one_way(spec: KernelSpec, axis: int) -> bool:
    operands = [*spec.before.loads, *spec.after.loads, *spec.after.stores]
    return not {axis, ~axis} <= {at for _, one in operands if one.tensor for at in one.dim_map}
