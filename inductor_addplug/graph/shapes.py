"""The sizes and strides of fake tensors, which may be symbolic."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

UNKNOWN_SIZE = 2**18  # Plans assume this of a size that depends on data.


def size_hint(size: int | torch.SymInt) -> int:
    """The value at this compilation. It may steer speed, never correctness."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, UNKNOWN_SIZE))


def numel_hint(sizes: Iterable[Any]) -> int:
    return math.prod(map(size_hint, sizes))


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def same_sizes(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(statically_known_true(a == b) for a, b in pairs)


def is_empty(sizes: Iterable[Any]) -> bool:
    return any(statically_known_true(size == 0) for size in sizes)


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several of its elements are known to lie at one address, by a stride of 0."""
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if statically_known_true(stride == 0) and statically_known_true(size > 1):
            return statically_known_true(tensor.numel() > 0)
    return False


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's axes, from the largest stride to the smallest."""

    def stride_key(axis: int) -> tuple[int, bool]:
        return -size_hint(tensor.stride(axis)), statically_known_true(tensor.size(axis) == 1)

    return tuple(sorted(range(tensor.ndim), key=stride_key))


def laid_out_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    order = memory_order(model)
    return tensor.permute(order).contiguous().permute([order.index(a) for a in range(model.ndim)])
