"""One node in place of some scans and their readers, and what its launch loads at each step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.fx import Node

from ...graph import building
from ...graph.nodes import accumulator_type, fuses, is_view, reached, value
from ...graph.shapes import memory_order, numel_hint, size_hint
from ...inductor.arithmetic import Evaluator
from ...inductor.buffers import reader
from ...inductor.launch import Function
from ...inductor.retarget import Lowered, Lowering, obstacle, retarget
from ...inductor.sizes import Expr
from ...passes.siblings import can_delay, merge_nodes
from ...sites.formulas import Label
from ...sites.summed_scans import STEP, Result, SummedScans, labels_of
from ..states import state_of

# Each of these takes ten instructions or more.
_COSTLY = (
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "sigmoid", "tanh", "erf", "sin", "cos"),
    *("pow", "sqrt", "rsqrt", "div", "reciprocal"),
)

Point = Mapping[Label, Expr]


def can_merge(summed: SummedScans) -> bool:
    ends = summed.ends
    delayed = set(reached(ends, lambda node: node.users))
    return not any(map(obstacle, ends)) and can_delay(min(ends), max(ends), delayed)


def merge(summed: SummedScans, lower: Lowering) -> None:
    site, sources = summed.sites[0], {end.args[0] for end in summed.ends}
    _store_costly_operands(summed)
    labels, layouts = labels_of(site), []
    for end in summed.readers:
        axes = [None if label is None else labels.index(label) for label in end.labels]
        layouts.append((axes, memory_order(value(end.node)), value(end.node).dtype))
    node = merge_nodes(summed.ends, _summed_scans, (summed.inputs, site.xs[0], layouts))
    building.inherit_marks(node, site.node)
    retarget(node, lower)
    building.erase_unused(sources)


def _summed_scans(inputs: Any, x: Any, layouts: Any) -> list[torch.Tensor]:
    """The node's fake results, which Inductor may ask for. Only the lowering computes values."""
    return [
        torch.empty_permuted(
            [1 if axis is None else x.size(axis) for axis in axes],
            order,
            dtype=dtype,
            device=x.device,
        )
        for axes, order, dtype in layouts
    ]


def _store_costly_operands(summed: SummedScans) -> None:
    """Many threads read each element of a smaller operand, and every one would compute it."""
    states = numel_hint(summed.sizes.values())
    lanes = states // max(size_hint(summed.sizes[STEP]), 1)

    def elements(node: Node) -> int:
        fake = node.meta.get("val")
        return numel_hint(fake.shape) if torch.is_tensor(fake) else 0

    def is_costly(node: Node) -> bool:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        return fuses(node) and name in _COSTLY

    def operands(node: Node) -> Sequence[Node]:
        return node.all_input_nodes if fuses(node) and not is_shared(node) else ()

    def is_shared(node: Node) -> bool:
        return elements(node) < states and not is_view(node)

    for node in filter(is_shared, reached(summed.inputs, operands)):
        # One that is the same at every step is computed before the loop.
        changes = elements(node) > lanes and fuses(node)
        if changes and any(
            map(is_costly, reached([node], lambda n: filter(fuses, n.all_input_nodes)))
        ):
            node.meta["inductor_realize_to_strides"] = True


class Steps:
    """The values of one step: the inputs of each scan, and then the operands of the terms."""

    def __init__(self, summed: SummedScans, lowered: Lowered) -> None:
        self.summed, self.dtype = summed, accumulator_type(summed.sites[0].outputs[0].dtype)
        self.device = summed.sites[0].outputs[0].device
        lengths = ir.convert_shape_to_inductor(summed.sizes.values())
        self.sizes = dict(zip(summed.sizes, lengths, strict=True))
        self.monoids, self.inputs = zip(
            *(state_of([site], lowered) for site in summed.sites), strict=True
        )
        self.loaders = [reader(lowered(leaf.node)) for leaf in summed.operands]
        scanned = (dtype for monoid in self.monoids for dtype in monoid.dtypes)
        self.dtypes = [*scanned, *[self.dtype] * len(self.loaders)]

    def scanned(self, scan: int, point: Point) -> list[Any]:
        site = self.summed.sites[scan]
        if scan and not site.reverse:  # Its operands were flipped for it.
            point = {**point, STEP: self.sizes[STEP] - 1 - point[STEP]}
        return [one.load(*_at(labels_of(site), point)) for one in self.inputs[scan]]

    def load(self, point: Point) -> list[Any]:
        scanned = [one for scan in range(len(self.inputs)) for one in self.scanned(scan, point)]
        pairs = zip(self.loaders, self.summed.operands, strict=True)
        operands = [read(*_at(leaf.labels, point)) for read, leaf in pairs]
        return [*scanned, *(ops.to_dtype(operand, self.dtype) for operand in operands)]

    @property
    def results(self) -> list[Result]:
        return list(dict.fromkeys(self.summed.results.values()))

    def terms(self) -> Function:
        """From `results` and the operands, to one term for each total."""
        summed, results = self.summed, self.results

        def terms(*values: Any) -> tuple[Any, ...]:
            known = {leaf: values[results.index(one)] for leaf, one in summed.results.items()}
            known |= zip(summed.operands, values[len(results) :], strict=True)
            evaluate: Callable[..., Any] = Evaluator(known.__getitem__, self.dtype)
            return tuple(evaluate(total.term) for total in summed.totals)

        return Function(terms, [self.dtype] * (len(results) + len(self.loaders)))


def _at(labels: Sequence[Label], point: Point) -> list[Expr]:
    return [0 if label is None else point[label] for label in labels]
