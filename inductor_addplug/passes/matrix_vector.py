"""A batched product of a scan's states with vectors, and its gradients, spelled as sums."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..graph import building
from ..graph.nodes import accumulator_type, in_backward, value
from ..graph.shapes import is_one, same_sizes
from ..graph.size_nodes import as_arguments
from ..sites.summed_scans import readers_of

aten, prims = torch.ops.aten, torch.ops.prims

_RESHAPES = aten.reshape.default, aten.view.default, aten._unsafe_view.default


def spell_out_products(scan: Node, is_wanted: Callable[[Node, int], bool]) -> None:
    """`is_wanted` is given the product, and the length of its vectors."""
    derived, readers = readers_of([scan])
    products = [node for node in readers if node.target is aten.bmm.default]
    if not products or not all(_is_by_vectors(node, derived) for node in products):
        return
    forward, *gradients = products
    width = value(forward.args[0]).size(2)
    if not (all(map(in_backward, gradients)) and isinstance(width, int)):
        return
    if not is_wanted(forward, width):
        return
    stacked = forward.args[0]
    is_stack = stacked.target in _RESHAPES and _has_matrices_of(stacked.args[0], stacked)
    batch = value(stacked.args[0] if is_stack else stacked).shape[:-2]
    # The states' own gradient is the outer product of the result's gradient and the vectors.
    siblings = dict.fromkeys(user for node in gradients for user in node.args[1].users)
    outer = [
        node
        for node in siblings
        if node.target is aten.bmm.default and is_one(value(node.args[0]).size(2))
    ]
    for product in dict.fromkeys([*products, *outer]):
        _spell_out(product, batch)


def _is_by_vectors(product: Node, derived: set[Node]) -> bool:
    vectors = product.args[1]
    is_float = value(product).is_floating_point()
    return is_float and is_one(value(vectors).size(2)) and vectors not in derived


def _has_matrices_of(node: Node, other: Node) -> bool:
    return same_sizes(value(node).shape[-2:], value(other).shape[-2:])


def _spell_out(product: Node, batch: Sequence[Any]) -> None:
    """It works on the batch axes that `matmul` had flattened, so that each keeps its meaning."""
    call, dtype = functools.partial(building.call, product, product), value(product).dtype
    rank, operands = len(batch) + 2, set(product.args)

    def reshaped(node: Node, shape: Sequence[Any]) -> Node:
        return call(aten.reshape.default, node, as_arguments(shape, product.prev, ()))

    def transposed(node: Node) -> Node:
        return call(aten.permute.default, node, [*range(rank - 2), rank - 1, rank - 2])

    def unstacked(node: Node) -> Node:
        shape = [*batch, *value(node).shape[-2:]]
        if node.target is aten.permute.default and list(node.args[1]) == [0, 2, 1]:
            return transposed(unstacked(node.args[0]))
        if node.target in _RESHAPES and same_sizes(value(node.args[0]).shape, shape):
            return node.args[0]
        return reshaped(node, shape)

    left, right = (
        call(prims.convert_element_type.default, unstacked(one), accumulator_type(dtype))
        for one in product.args
    )
    if is_one(value(left).size(-1)):
        result = call(aten.mul.Tensor, left, right)
    else:
        result = call(
            aten.sum.dim_IntList, call(aten.mul.Tensor, left, transposed(right)), [-1], True
        )
    result = call(prims.convert_element_type.default, result, dtype)
    result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    # The scans were read before this, and the product may be an operand of one.
    building.overwrite(product, reshaped(result, value(product).shape))
    building.erase_unused(operands)
