"""A batched product of a scan's states with vectors, spelled as the sum that it is."""

import functools

import torch
from torch.fx import Node

from ..graph import building
from ..graph.laziness import sole_reader
from ..graph.nodes import accumulator_type, value
from ..graph.shapes import is_one, same_sizes
from ..graph.size_nodes import as_arguments

aten, prims = torch.ops.aten, torch.ops.prims


def sole_product(scan: Node) -> Node | None:
    """The `bmm` that alone reads the scan's results, as matrices that `matmul` has stacked."""
    product, derived = sole_reader(scan)
    if not product or product.target is not aten.bmm.default:
        return None
    matrices, vectors = product.args
    is_by_vectors = is_one(value(vectors).size(2)) and vectors not in derived
    is_fixed = isinstance(value(matrices).size(2), int)
    return product if is_by_vectors and is_fixed and value(product).is_floating_point() else None


def spell_out_as_sum(product: Node) -> None:
    call, (matrices, vectors) = functools.partial(building.call, product, product), product.args
    stacked, dtype = matrices, value(product).dtype
    if stacked.target in (aten.reshape.default, aten.view.default):
        is_stack = same_sizes(value(stacked.args[0]).shape[-2:], value(stacked).shape[-2:])
        matrices = stacked.args[0] if is_stack else stacked

    def reshaped(node: Node, shape: list[int]) -> Node:
        return call(aten.reshape.default, node, as_arguments(shape, product.prev, ()))

    *batch, _, width = value(matrices).shape
    operands = matrices, reshaped(vectors, [*batch, 1, width])
    widened = (
        call(prims.convert_element_type.default, one, accumulator_type(dtype)) for one in operands
    )
    total = call(aten.sum.dim_IntList, call(aten.mul.Tensor, *widened), [-1])
    total = call(prims.convert_element_type.default, total, dtype)
    total = call(aten.clone.default, total, memory_format=torch.contiguous_format)
    building.replace(product, reshaped(total, list(value(product).shape)))
    building.erase_unused({stacked})
