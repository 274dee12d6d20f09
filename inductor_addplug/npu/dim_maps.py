"""Following a tensor's dimensions through the nodes that only rearrange them."""

from typing import Any

import torch
from torch.fx import Node

from ..graph.nodes import RESHAPES, value
from ..graph.shapes import is_one, same_sizes
from .spec import DimMap, axis_of

aten, prims = torch.ops.aten, torch.ops.prims

FLIPS = (prims.rev.default, aten.flip.default)


def broadcast(node: Node, dim_map: DimMap) -> DimMap:
    """The map of a tensor whose last dimensions line up with the last of `dim_map`."""
    shape = value(node).shape
    padded = [*[None] * len(shape), *dim_map][len(dim_map) :]
    return tuple(None if is_one(size) else at for size, at in zip(shape, padded, strict=True))


def source_dims(node: Node) -> DimMap | None:
    """If the node only rearranges its source: the source's map, relative to the node."""
    if node.target not in (*RESHAPES, *FLIPS, aten.permute.default, aten.expand.default):
        return None
    source, shape = node.args[0], value(node).shape
    dims: list[Any] = list(range(len(shape)))
    if node.target in RESHAPES:
        long = [dim for dim in dims if not is_one(shape[dim])]
        sizes = value(source).shape
        if not same_sizes([size for size in sizes if not is_one(size)], [shape[d] for d in long]):
            return None
        dims = [None if is_one(size) else long.pop(0) for size in sizes]
    elif node.target is not aten.expand.default:
        named = [dim % max(len(shape), 1) for dim in node.args[1]]
        is_flip = node.target in FLIPS
        dims = [(~dim if dim in named else dim) if is_flip else named.index(dim) for dim in dims]
    return broadcast(source, dims)


def compose(dims: DimMap, dim_map: DimMap) -> DimMap:
    """From a map relative to a node, and the node's own, to a map into the iteration space."""

    def follow(dim: int | None) -> int | None:
        at = None if dim is None else dim_map[axis_of(dim)]
        return at if at is None or dim is None or dim >= 0 else ~at

    return tuple(map(follow, dims))


def invert(dims: DimMap, rank: int) -> DimMap:
    """The map of a node of this rank, relative to the source that `dims` describes."""
    inverse: list[int | None] = [None] * rank
    for own, dim in enumerate(dims):
        if dim is not None:
            inverse[axis_of(dim)] = own if dim >= 0 else ~own
    return inverse
