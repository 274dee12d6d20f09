"""Each ATen form of a scan, read into a `ScanSite` together with what surrounds it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from .. import monoids
from ..graph.layouts import copied_order
from ..graph.nodes import DTYPES, ancestors, arguments, is_pointwise, reached, value
from ..graph.shapes import is_empty, is_one, memory_order
from ..report import Refusal

aten, prims = torch.ops.aten, torch.ops.prims

_COMBINERS = {
    aten.cumsum.default: "sum",
    aten.cumprod.default: "prod",
    aten.logcumsumexp.default: "logsumexp",
    aten.cummax.default: "max",
    aten.cummin.default: "min",
}
_NEIGHBOURHOOD = 64  # So many nodes round a scan are looked at.


@dataclass(frozen=True)
class ScanSite:
    """A scan by a named combiner, or else by a user's function."""

    node: Node
    xs: tuple[Node, ...]
    outputs: tuple[torch.Tensor, ...]  # the fake tensors of those that are used
    axis: int
    combiner: str | None = None  # one of `monoids.OPERATORS`
    gate: Node | None = None
    starts: Node | None = None
    reverse: bool = False
    lagged: bool = False
    function: Node | None = None
    closure: tuple[Any, ...] = ()  # The function takes these outside values after two states.
    stored_order: tuple[int, ...] | None = None  # of the result's axes, in place of eager's

    @property
    def operands(self) -> tuple[Node, ...]:
        """The tensors that enter the state, in its order."""
        return (*self.xs, *filter(None, (self.gate, self.starts)))

    @property
    def has_steps(self) -> bool:
        """Whether there is anything to combine."""
        return bool(self.shape) and not is_empty(self.shape) and not is_one(self.shape[self.axis])

    @property
    def wants_positions(self) -> bool:
        """Whether the indices of a `cummax` or `cummin` are used."""
        return self.combiner is not None and len(self.outputs) == 2

    @property
    def helper_count(self) -> int:
        """Beside its outputs, a state holds gates, flags and the outside values of a function."""
        return 1 + len(used_closure(self.node)) if self.function else len(self.operands) - 1

    def monoid(self, position_type: torch.dtype = torch.int64) -> monoids.Monoid:
        """For a named combiner. Each back end compiles a function in its own way."""
        assert self.combiner is not None
        dtype = self.outputs[0].dtype
        if self.wants_positions:
            return monoids.arg_extreme(self.combiner, dtype, position_type)
        return monoids.of_scan(self.combiner, dtype, bool(self.gate), bool(self.starts))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.outputs[0].shape)

    @property
    def order(self) -> tuple[int, ...]:
        return self.stored_order or memory_order(self.outputs[0])

    def as_copied(self) -> "ScanSite":
        """If the result is wanted only for a transposed copy, it lies as that copy would."""
        is_single = isinstance(value(self.node), torch.Tensor)
        used = [self.node] if is_single else [user for user in self.node.users if user.users]
        return replace(self, stored_order=copied_order(used[0])) if len(used) == 1 else self

    @property
    def geometry(self) -> tuple[Any, ...]:
        """It is equal for scans that can share a launch."""
        return str(self.shape), self.axis, self.order, self.flipped_back

    @cached_property
    def flipped_back(self) -> bool:
        """Whether its result is flipped along the axis, so that it is best run from the far end."""
        return _is_flipped_later(self.node, self.axis)

    @cached_property
    def beside_reduction(self) -> bool:
        around = islice(_surroundings(self.node), _NEIGHBOURHOOD)
        return any(_reduces(near, self.shape, self.axis) for near in around)


def read(node: Node) -> ScanSite | Refusal:
    site = _read_function(node) if node.target is associative_scan_op else _read_named(node)
    inputs = list(map(value, site.operands))
    if len({str(value(x).shape) for x in site.xs}) > 1:
        return Refusal("its inputs differ in shape; expand them to one")
    if unsupported := [t.dtype for t in (*inputs, *site.outputs) if t.dtype not in DTYPES]:
        return Refusal(f"{unsupported[0]} is not supported")
    if node.target is aten.logcumsumexp.default and not inputs[0].is_floating_point():
        raise NotImplementedError(f"logcumsumexp is not implemented for {inputs[0].dtype}")
    return site


def _read_function(node: Node) -> ScanSite:
    function, xs, closure = node.args
    return ScanSite(
        node, tuple(xs), tuple(value(node)), axis=0, function=function, closure=tuple(closure)
    )


def _read_named(node: Node) -> ScanSite:
    given, x, outputs = arguments(node), node.args[0], tuple(tree_leaves(value(node)))
    if not any(user.args[1:] == (1,) for user in node.users):
        outputs = outputs[:1]
    return ScanSite(
        node,
        (x,),
        outputs,
        axis=given["dim"] % max(value(x).ndim, 1),
        combiner=given.get("combine") or _COMBINERS[node.target],
        gate=given.get("gate"),
        starts=given.get("starts"),
        reverse=given.get("reverse", False),
        lagged=given.get("lagged", False),
    )


def function_of(scan: Node) -> GraphModule:
    return getattr(scan.graph.owning_module, scan.args[0].target)


def closure_of(scan: Node) -> dict[Node, Node]:
    """From the function's further parameters to the values that they are given."""
    parameters = function_of(scan).graph.find_nodes(op="placeholder")
    return dict(zip(parameters[2 * len(scan.args[1]) :], scan.args[2], strict=True))


def used_closure(scan: Node) -> list[Node]:
    """The outside tensors and numbers that the function computes with."""
    return [outer for inner, outer in closure_of(scan).items() if inner.users]


def carried_outputs(site: ScanSite, wanted: Iterable[int]) -> list[int]:
    """These outputs, and those that they need from the step before."""
    if not site.function:
        return [0]
    graph = getattr(site.function.graph.owning_module, site.function.target).graph
    earlier = graph.find_nodes(op="placeholder")[: len(site.xs)]
    results = tree_leaves(graph.output_node().args)

    def needs(number: int) -> list[int]:
        sources = {results[number], *ancestors(results[number])}
        return [n for n, parameter in enumerate(earlier) if parameter in sources]

    return sorted(reached(wanted, needs))


def _is_flipped_later(node: Node, axis: int) -> bool:
    queue = [(user, axis) for user in node.users]
    for user, along in islice(queue, _NEIGHBOURHOOD):
        if user.target is prims.rev.default and along in user.args[1]:
            return True
        if user.target is aten.permute.default:
            axes = [a % len(user.args[1]) for a in user.args[1]]
            queue += [(next_user, axes.index(along)) for next_user in user.users]
        elif is_pointwise(user):
            queue += [(next_user, along) for next_user in user.users]
    return False


def _surroundings(start: Node) -> Iterator[Node]:
    """Nodes that only pointwise nodes separate from `start` or its inputs, the nearest first."""
    seen, queue = {start}, [start]
    for node in queue:
        sources = node.all_input_nodes
        for near in (*node.users, *sources, *(user for s in sources for user in s.users)):
            if near not in seen:
                seen.add(near)
                yield near
                if is_pointwise(near):
                    queue.append(near)


def _reduces(node: Node, shape: tuple[Any, ...], axis: int) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.is_view or not node.args:
        return False
    source, results = value(node.args[0]), tree_leaves(node.meta.get("val"))
    if not results or not all(isinstance(t, torch.Tensor) for t in (source, results[0])):
        return False
    before, after = shape[:axis], shape[axis + 1 :]
    reduced = str((*before, *after)), str((*before, 1, *after))
    return str(tuple(source.shape)) == str(shape) and str(tuple(results[0].shape)) in reduced
