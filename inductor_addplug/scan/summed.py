"""A scan and the sum of its states in one launch, so that the states are never stored."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from ..graph import building
from ..graph.nodes import accumulator_type, value
from ..graph.shapes import memory_order
from ..hardware.tiles import Config, ceil_pow2
from ..inductor.arithmetic import Evaluator, monoid_functions
from ..inductor.buffers import emit, reader
from ..inductor.launch import Decision, Function, Launch, Producer, Space, dense_layout
from ..inductor.retarget import Lowered, retarget
from ..inductor.sizes import Expr, ceil_div, product, unravel
from ..passes.siblings import merge_nodes
from ..sites.formulas import Label
from ..sites.summed_scans import SummedScan
from .plan import SUMMED_DEPTH
from .states import state_of


def claim_summed_scan(summed: SummedScan, tiles: list[Config]) -> None:
    scan, total = summed.site.node, summed.total
    terms, result, labels = total.args[0], value(total), summed.result_labels
    inputs = [*scan.all_input_nodes, *(leaf.node for leaf in summed.operands)]
    axes = [None if label is None else summed.labels.index(label) for label in labels]
    layout = summed.site.xs[0], axes, memory_order(result), result.dtype
    node = merge_nodes([total], _summed_scan, (inputs, *layout))
    building.inherit_marks(node, scan)
    retarget(node, functools.partial(_lower, summed, labels, tiles))
    building.erase_unused({terms})


def _summed_scan(inputs: Any, x: Any, axes: Any, order: Any, dtype: Any) -> list[torch.Tensor]:
    """The node's fake result, which Inductor may ask for. Only the lowering computes values."""
    shape = [1 if axis is None else x.size(axis) for axis in axes]
    return [torch.empty_permuted(shape, order, dtype=dtype, device=x.device)]


def _lower(
    summed: SummedScan, labels: Sequence[Label], tiles: list[Config], lowered: Lowered
) -> list[ir.TensorBox]:
    site, result, operands = summed.site, value(summed.total), summed.operands
    monoid, inputs = state_of([site], lowered)
    shape, order = ir.convert_shape_to_inductor(result.shape), memory_order(result)
    in_memory = [labels[axis] for axis in order]
    sizes, place = [shape[axis] for axis in order], in_memory.index(summed.labels[site.axis])
    before, length, after = sizes[:place], sizes[place], sizes[place + 1 :]
    extents, dtype = [product(before), length, product(after)], accumulator_type(result.dtype)
    loaders = [reader(lowered(leaf.node)) for leaf in operands]

    def load(outer: Expr, step: Expr, inner: Expr, slot: Expr) -> list[Any]:
        point = *unravel(outer, before), step, *unravel(inner, after)
        places = dict(zip(in_memory, point, strict=True)) | {summed.summed: slot, None: 0}
        state = [one.load(*map(places.get, summed.labels)) for one in inputs]
        pairs = zip(loaders, operands, strict=True)
        others = [read(*map(places.get, leaf.labels)) for read, leaf in pairs]
        return [*state, *(ops.to_dtype(other, dtype) for other in others)]

    def term(*values: Any) -> Any:
        known = {leaf: values[number] for leaf, number in summed.states.items()}
        known |= zip(operands, values[len(inputs) :], strict=True)
        return Evaluator(known.__getitem__, dtype)(summed.term)

    dtypes, slots = [*monoid.dtypes, *[dtype] * len(operands)], ceil_pow2(summed.slots)
    launch = Launch(
        "summed_walk",
        configs=lambda _: tiles,
        grid=lambda tile: ceil_div(extents[0] * extents[2], tile["LANES"]),
        sizes=dict(zip(("outers", "length", "inners"), extents, strict=True))
        | {"slots": summed.slots, "SLOTS": slots},
        options={
            "dtypes": monoid.dtypes,
            "operand_count": len(operands),
            "sum_type": dtype,
            "depth": SUMMED_DEPTH,
            "group": min(slots, SUMMED_DEPTH),
            "fixed_length": length.is_number,
        },
        producers={"values": Producer(load, [*extents, summed.slots], *dtypes)},
        functions=monoid_functions(monoid) | {"term": Function(term, dtypes)},
        results=[dense_layout(result.device, result.dtype, shape, order)],
        space=Space(extents, lambda *at: list(zip(at, extents, strict=True))),
        decisions=[Decision(site.node, "its states are summed at once, and never stored")],
    )
    return emit(launch, result.device)
