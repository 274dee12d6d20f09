"""The backward of `embedding`, rewritten as plain scatter-adds. Each rule returns its scatters."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..graph import building
from ..graph.nodes import context_of, value
from ..graph.size_nodes import as_arguments

aten = torch.ops.aten


def rewrite_dense_backward(
    node: Node,
    grad_output: Node,
    indices: Node,
    num_weights: Any,
    padding_idx: Any,
    scale_grad_by_freq: bool,
) -> Sequence[Node]:
    """torch_npu keeps this operator whole."""
    call = functools.partial(building.call, node, node)

    def filled(shape: Sequence[Any], number: int, dtype: torch.dtype) -> Node:
        return call(aten.full.default, shape, number, dtype=dtype, device=value(node).device)

    def summed(shape: Sequence[Any], values: Node) -> Node:
        zeros = filled(shape, 0, value(values).dtype)
        scatters.append(call(aten.index_put.default, zeros, [indices], values, True))
        return scatters[-1]

    scatters: list[Node] = []
    rows, dtype = grad_output, value(node).dtype
    if scale_grad_by_freq:
        counts = summed([num_weights, 1], filled([], 1, torch.int32))
        rows = call(aten.div.Tensor, rows, call(aten.index.Tensor, counts, [indices]))
    if padding_idx != -1:
        is_padding = call(aten.eq.Scalar, call(aten.unsqueeze.default, indices, -1), padding_idx)
        rows = call(aten.where.self, is_padding, filled([], 0, dtype), rows)
    building.replace(node, summed(as_arguments(value(node).shape, node.prev, ()), rows))
    return scatters


def rewrite_masked_put(
    node: Node, mask: Node, indices: Any, values: Node, **_: Any
) -> Sequence[Node]:
    """Embedding backward from torch 2.14 on. An index may be anything where the mask is off."""
    call = functools.partial(building.call, node, node)

    def reused(op: Any, *args: Any) -> Node:
        """Embeddings of one index then still have one index, and so can share a sort."""
        twins = (user for user in args[0].users if (user.target, user.args) == (op, args))
        usable = (twin for twin in twins if twin < node and context_of(twin) == context_of(node))
        return next(usable, None) or call(op, *args)

    def clamped(axis: int, index: Node) -> Node:
        size = value(node).shape[axis]
        low, high = as_arguments([-size, size - 1], node.prev, ())
        return reused(aten.clamp_max.default, reused(aten.clamp_min.default, index, low), high)

    zero = call(aten.full.default, [], 0, dtype=value(values).dtype, device=value(node).device)
    safe = [index and clamped(axis, index) for axis, index in enumerate(indices)]
    kept = call(aten.where.self, mask, values, zero)
    scatter = call(aten.index_put.default, node.args[0], safe, kept, True)
    building.replace(node, scatter)
    return [scatter]
