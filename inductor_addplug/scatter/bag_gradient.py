"""The dense gradient of `embedding_bag`, as the operands of a scatter into zeros."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops

from ..graph.nodes import accumulator_type
from ..inductor.buffers import counting, pointwise, reader, stable_sort, stored
from ..sites.scatter_forms import BAG_MAXIMUM, BAG_MEAN
from .operands import Tensors


def gradient_tensors(given: Mapping[str, Any]) -> Tensors:
    """`given` are the lowered arguments of `_embedding_bag_backward`."""
    return (_maximum_gradient if given["mode"] == BAG_MAXIMUM else _sum_gradient)(given)


def bag_of_each_lookup(indices: Any, offsets: Any) -> Any:
    positions = counting(indices.get_size()[0], indices.get_device())
    offsets = lowering.to_dtype(offsets, torch.int64)
    if isinstance(offsets.data, ir.BaseView):  # Stock's search reads whole buffers only.
        offsets = stored(lowering.clone(offsets))
    return lowering.sub(stored(lowering.searchsorted(offsets, positions, right=True)), 1)


def _sum_gradient(given: Mapping[str, Any]) -> Tensors:
    """Each lookup receives the gradient of its bag, weighted or averaged."""
    grad, indices, weights = given["grad"], given["indices"], given["per_sample_weights"]
    (bags, width), (lookups,) = grad.get_size(), indices.get_size()
    dtype, device = accumulator_type(grad.get_dtype()), grad.get_device()
    # The forward's own map from lookups to bags is not filled in on every device.
    is_filled = device.type == "cuda"
    bag_of = reader(
        given["offset2bag"] if is_filled else bag_of_each_lookup(indices, given["offsets"])
    )
    read_grad, read_index, read_size = map(reader, (grad, indices, given["bag_size"]))
    read_weight = None if weights is None else reader(weights)
    read_uses = reader(_uses(indices)) if given["scale_grad_by_freq"] else None

    def load(lookup: Any, column: Any) -> Any:
        number = bag_of(lookup)
        in_a_bag = ops.lt(number, ops.index_expr(bags, torch.int64))
        number = ops.where(in_a_bag, number, ops.constant(0, torch.int64))
        bag = ops.indirect_indexing(number, bags, wrap_neg=False)
        share = ops.to_dtype(read_grad(bag, column), dtype)
        if read_weight:
            share = ops.mul(share, ops.to_dtype(read_weight(lookup), dtype))
        if given["mode"] == BAG_MEAN:
            share = ops.truediv(share, ops.to_dtype(read_size(bag), dtype))
        if read_uses:
            share = ops.truediv(share, ops.to_dtype(read_uses(lookup), dtype))
        is_real = ops.ne(
            read_index(lookup), ops.constant(given["padding_idx"], indices.get_dtype())
        )
        return ops.where(ops.logical_and(in_a_bag, is_real), share, ops.constant(0, dtype))

    return Tensors(_zeros(given), [indices], pointwise(load, [lookups, width], dtype, device))


def _maximum_gradient(given: Mapping[str, Any]) -> Tensors:
    """Each column of a bag's gradient goes to the row that won it. Empty bags have no winner."""
    grad, winners = given["grad"], given["maximum_indices"]
    read_grad, read_size = reader(grad), reader(given["bag_size"])

    def load(bag: Any, column: Any) -> Any:
        is_filled = ops.gt(read_size(bag), ops.constant(0, given["bag_size"].get_dtype()))
        return ops.where(is_filled, read_grad(bag, column), ops.constant(0, grad.get_dtype()))

    source = pointwise(load, grad.get_size(), grad.get_dtype(), grad.get_device())
    return Tensors(_zeros(given), [winners], source)


def _zeros(given: Mapping[str, Any]) -> Any:
    grad = given["grad"]
    shape = [given["num_weights"], grad.get_size()[1]]
    return lowering.full(shape, 0, dtype=grad.get_dtype(), device=grad.get_device())


def _uses(indices: Any) -> Any:
    """For each lookup, how many lookups want the same row."""
    in_order, _ = stable_sort(indices, stable=True)
    ends, starts = (lowering.searchsorted(in_order, indices, right=side) for side in (True, False))
    return stored(lowering.sub(ends, starts))
