"""Argument checks whose errors name the argument and what was expected of it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def check_tensors(op: str, **tensors: Any) -> None:
    """They are tensors, on the device of the first."""
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: `{name}` must be a tensor, but is a {type(tensor).__name__}")
        if tensor.device != tensors[first].device:
            raise ValueError(
                f"{op}: `{name}` must be on the device of `{first}`, {tensors[first].device}, "
                f"but is on {tensor.device}"
            )


def check_dtype(op: str, name: str, tensor: Tensor, dtypes: Sequence[Any]) -> None:
    if tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{op}: `{name}` must have dtype {wanted}, but has {tensor.dtype}")


def check_shape(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"{op}: `{name}` must have shape {tuple(shape)}, but has {tuple(tensor.shape)}"
        )


def check_broadcasts(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size != wanted and size != 1 for size, wanted in pairs):
        raise ValueError(
            f"{op}: `{name}` must broadcast to shape {tuple(shape)}, but has {tuple(tensor.shape)}"
        )


def checked_dim(op: str, dim: int, rank: int) -> int:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise IndexError(f"{op}: `dim` must be an axis of a tensor of rank {rank}, but is {dim!r}")
    return list(range(rank))[dim]  # a plain integer, even where sizes are dynamic
