"""Scans. The iteration space is the scanned tensor, and a flip round it is a backward `DimMap`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from .. import library
from ..graph.guards import is_below
from ..graph.nodes import accumulator_type, uniform_value, value
from ..graph.shapes import is_one, memory_order
from ..hardware.targets import Ascend
from ..monoids import Combine, State
from ..passes.scan_arguments import spell_out_lag
from ..passes.scan_by_doubling import spell_out_by_doubling
from ..report import Refusal
from ..settings import Settings
from ..sites.scan import ScanSite, function_of, read, used_closure
from .expressions import Code, Value, evaluate, is_expressible
from .fusion import FusionGroup
from .spec import KernelSpec, Operand, Stage, axis_of

aten = torch.ops.aten


def claim(site: ScanSite, chip: Ascend, settings: Settings) -> Refusal | None:
    node = site.node
    if site.function and (problem := _unwritable(node)):
        spell_out_by_doubling(node)
        return Refusal(f"{problem}, so it runs as pointwise passes")
    if node.target is library.scan:
        spell_out_lag(node)
        site = cast(ScanSite, read(node))

    shape, axis = site.shape or (1,), site.axis
    long = [a for a in memory_order(site.outputs[0]) if not is_one(shape[a])]
    is_along = long[-1:] == [axis]
    # A tile needs the axis that is fastest in memory, and the fastest of the lanes.
    scalar_axes = set(range(len(shape))) - {*long[-1:], *[a for a in long if a != axis][-1:]}
    group, spec = _build(site, chip, scalar_axes, flippable=axis)
    if is_along and not _runs_one_way(spec, axis):  # That cannot be tiled, so the flips stay out.
        group, spec = _build(site, chip, scalar_axes, flippable=None)
    is_sum = site.combiner == "sum" and not site.helper_count and value(node).dtype != torch.bool
    if is_sum and is_along:
        group.commit(
            replace(spec, template="sum_tiles"), shape, "its steps are neighbours in memory"
        )
    else:
        group.commit(spec, shape, "a tile of lanes takes one step at a time")
    return None


def _build(
    site: ScanSite, chip: Ascend, scalar_axes: set[int], flippable: int | None
) -> tuple[FusionGroup, KernelSpec]:
    node, axis, axes = site.node, site.axis, range(len(site.shape) or 1)
    is_single = isinstance(value(node), torch.Tensor)
    numbers = {node: 0} if is_single else {user: user.args[1] for user in node.users}
    group = FusionGroup(node, dict.fromkeys(numbers, axes), scalar_axes, flippable=flippable)
    before, between, after = Code("step"), Code("joined"), Code("value")
    values, combine = _state(site, lambda source: group.read(before, source, axes), before)
    states = [accumulator_type(v.dtype) for v in values]

    def named(code: Code, prefix: str) -> State:
        held = [Value(f"{prefix}{number}", dtype) for number, dtype in enumerate(states)]
        # A user's function sees its own types. Our monoids run in the wide ones.
        return list(map(code.convert, held, (v.dtype for v in values))) if site.function else held

    def widened(code: Code, results: State) -> Stage:
        return code.stage([code.convert(*pair) for pair in zip(results, states, strict=True)])

    for result, number in numbers.items():
        state = Value(f"state{number}", states[number])
        group.define(after, result, after.convert(state, value(result).dtype))
    spec = KernelSpec(
        "scan_steps",
        chip,
        before=widened(before, values),
        join=widened(between, combine(between, named(between, "state"), named(between, "next"))),
        after=group.storing(after),
        states=states,
        walked=[axis],
    )
    return group, _reversed(spec, axis) if site.reverse else spec


def _state(site: ScanSite, load: Callable[[Any], Value], code: Code) -> tuple[State, Combine]:
    """The values that enter at each step, and how two states combine."""
    if site.function:
        return list(map(load, site.operands)), _by_function(function_of(site.node).graph)
    x, dtype = load(site.xs[0]), site.outputs[0].dtype
    values = [x if x.dtype == dtype else code.cast(x, dtype), *map(load, site.operands[1:])]
    if not site.wants_positions:
        return values, site.monoid().combine
    fits = not site.shape or is_below(site.shape[site.axis], 2**31)
    position = Operand(None, torch.int32 if fits else torch.int64, [site.axis])
    return [*values, code.load(position)], site.monoid(position.dtype).combine


def _unwritable(scan: Node) -> str | None:
    """Why our expressions cannot hold the scan's function, if they cannot."""
    if any(isinstance(value(outside), torch.Tensor) for outside in used_closure(scan)):
        return "its function closes over a tensor"
    for inner in function_of(scan).graph.nodes:
        if inner.op == "call_function" and not _is_pointwise(inner):
            return f"we cannot write its {inner.target}"
    return None


def _is_pointwise(node: Node) -> bool:
    is_constant = uniform_value(node) is not None
    if is_constant or node.target is aten.expand.default or node.target is aten.alias.default:
        return True
    return is_expressible(node) and all(
        isinstance(value(source), torch.Tensor) for source in node.all_input_nodes
    )


def _by_function(function: Graph) -> Combine:
    def combine(code: Code, earlier: State, later: State) -> State:
        # Dynamic sizes arrive as further arguments, which a pointwise function never reads.
        known = dict(zip(function.find_nodes(op="placeholder"), [*earlier, *later], strict=False))

        def lookup(argument: Any) -> Any:
            return known[argument] if isinstance(argument, Node) else argument

        for node in function.nodes:
            if (number := uniform_value(node)) is not None:
                known[node] = code.cast(number, value(node).dtype)
            elif is_expressible(node):
                known[node] = evaluate(code, node, lookup)
            elif node.op == "call_function":
                known[node] = lookup(node.args[0])
        return list(map(lookup, function.output_node().args[0]))

    return combine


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
