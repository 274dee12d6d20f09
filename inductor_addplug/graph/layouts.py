"""How the tensors round a site lie in memory, seen along the site's own axes."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from .nodes import is_pointwise, reached, uniform_value, value
from .shapes import memory_order, same_sizes, size_hint

aten = torch.ops.aten

_SAMPLE = 32  # A warp reads at least so many elements at once.
_SECTOR_BYTES = 32
_FEW_SECTORS = 3  # A warp fetches so many as quickly as one.


def full_operands(node: Node) -> list[torch.Tensor]:
    """The tensors of the node's shape from which it is computed, each with its own strides."""

    def operands(user: Node) -> list[Node]:
        sources = user.all_input_nodes if _keeps_axes(user) else []
        return [source for source in sources if _has_shape_of(source, node)]

    leaves = (one for one in reached([node], operands) if not _keeps_axes(one))
    return [value(one) for one in leaves if uniform_value(one) is None and not _repeats(value(one))]


def is_strided(tensor: torch.Tensor, axes: Sequence[int]) -> bool:
    """Whether a walk along these axes, the slowest first, wastes half of what it fetches."""
    places = itertools.product(*(range(min(size_hint(tensor.size(a)), _SAMPLE)) for a in axes))
    strides = [size_hint(tensor.stride(axis)) * tensor.itemsize for axis in axes]
    offsets = [
        sum(at * stride for at, stride in zip(place, strides, strict=True))
        for place in itertools.islice(places, _SAMPLE)
    ]
    filled = math.ceil(len(offsets) * tensor.itemsize / _SECTOR_BYTES)
    return len({offset // _SECTOR_BYTES for offset in offsets}) >= max(2 * filled, _FEW_SECTORS + 1)


def copied_order(node: Node) -> tuple[int, ...]:
    """The node's axes in memory: its own, or those of the copy that is all it is wanted for."""
    order, axes = memory_order(value(node)), list(range(value(node).ndim))
    while len(node.users) == 1:
        (user,) = node.users
        if user.target is aten.permute.default:
            axes = [axes[axis] for axis in user.args[1]]
        elif not (_keeps_axes(user) and _has_shape_of(user, node)):
            break
        elif user.target is aten.clone.default:
            order = tuple(axes[axis] for axis in memory_order(value(user)))
        node = user
    return order


def _keeps_axes(node: Node) -> bool:
    is_elementwise = is_pointwise(node) or node.target is torch.ops.prims.rev.default
    return is_elementwise and isinstance(node.target, torch._ops.OpOverload)


def _repeats(tensor: torch.Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size_hint(size) > 1 and size_hint(stride) == 0 for size, stride in pairs)


def _has_shape_of(node: Node, other: Node) -> bool:
    fake = node.meta.get("val")
    return isinstance(fake, torch.Tensor) and same_sizes(fake.shape, value(other).shape)
