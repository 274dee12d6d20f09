"""The ATen forms of a gather, as the dimensions that its indices address and those that follow."""

from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph.nodes import GATHERS, arguments, came_from, is_broadcast, value
from .dim_maps import broadcast
from .expressions import CHIP_DTYPES
from .spec import ROW_BYTES, DimMap

aten, prims = torch.ops.aten, torch.ops.prims


class Gather(NamedTuple):
    """Its maps are relative to the result."""

    source: Node
    dim_map: DimMap
    indices: dict[int, tuple[Node, DimMap]]  # by the dimension of the source
    wraps: bool


def read_gather(node: Node) -> Gather | None:
    if node.target not in GATHERS:
        return None
    if node.target is aten.index.Tensor:
        indices = list(node.args[1])
    elif node.target is aten.embedding.default:
        indices = [node.args[1]]
    else:
        indices = [None] * (node.args[1] % max(value(node).ndim, 1)) + [node.args[2]]
    source, rank = node.args[0], value(node).ndim
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    if (
        value(source).dtype not in CHIP_DTYPES
        or value(source).ndim <= last
        or last - first >= len(given)
        or any(value(index).dtype not in (torch.int64, torch.int32) for index in given.values())
        or any(value(index).device != value(source).device for index in given.values())
    ):
        return None
    after = value(source).ndim - last - 1
    end = rank if node.target is aten.gather.default else rank - after
    dim_map = [*range(first), *[None] * len(given), *range(rank - after, rank)]
    placed = {dim: (index, _varying(index, range(end))) for dim, index in given.items()}
    wraps = not came_from(node, "index_select", "gather", "embedding")
    return Gather(source, broadcast(source, dim_map), placed, wraps)


def _varying(index: Node, dim_map: DimMap) -> DimMap:
    places = enumerate(broadcast(index, dim_map))
    return tuple(None if is_broadcast(index, axis) else at for axis, at in places)


def repeats_a_block(gather: Gather) -> bool:
    """Whether it is `source[..., arange(columns) % block]`, for a block of 32 bytes."""
    source = value(gather.source)
    if list(gather.indices) != [source.ndim - 1]:
        return False
    index, block = gather.indices[source.ndim - 1][0], ROW_BYTES // source.dtype.itemsize
    if index.target is not aten.remainder.Scalar or index.args[1] != block:
        return False
    counter = index.args[0]
    return (
        counter.target is prims.iota.default
        and (arguments(counter)["start"], arguments(counter)["step"]) == (0, 1)
        and statically_known_true(source.shape[-1] >= block)
    )
