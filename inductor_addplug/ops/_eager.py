"""In eager mode on a GPU or an NPU, an operator compiles its own definition."""

import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..backend import addplug
from ..target import DEVICE_TYPES

_OPTIONS = {"addplug.force": True, "addplug.disable": ""}


def run(definition: Any, *args: Any) -> Any:
    """The first argument is, or starts with, a tensor on the device."""
    if torch.compiler.is_compiling() or tree_leaves(args[0])[0].device.type not in DEVICE_TYPES:
        return definition(*args)
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return _compiled(definition, (modes, *map(_kind, tree_leaves(args))))(*args)


def apart_from(written: Tensor | None, operand: Any) -> Any:
    """The operand, copied if it is another view of the memory that will be written."""
    if torch.compiler.is_compiling() or written is None or not isinstance(operand, Tensor):
        return operand
    shares = operand.untyped_storage().data_ptr() == written.untyped_storage().data_ptr()
    return operand.clone() if shares and operand is not written else operand


def _kind(argument: Any) -> Hashable:
    """Calls of one kind share a plan, and Dynamo's limit on recompilations."""
    if isinstance(argument, Tensor):
        scales = tuple((size.bit_length() + 1) // 3 if size else -1 for size in argument.shape)
        order = tuple(sorted(range(argument.ndim), key=argument.stride))
        return argument.dtype, argument.device, argument.requires_grad, scales, order
    return float if isinstance(argument, float) else getattr(argument, "__code__", argument)


@functools.cache
def _compiled(definition: Any, kind: Hashable) -> Callable[..., Any]:
    # Dynamo keeps its cache and its record of sizes by code object and name.
    name = f"{definition.__name__}_{_compiled.cache_info().currsize}"
    copy = FunctionType(definition.__code__.replace(co_name=name), definition.__globals__)
    return torch.compile(copy, backend=addplug, options=_OPTIONS)
