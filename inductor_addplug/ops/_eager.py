"""In eager mode on a GPU or an NPU, an operator compiles its own definition.

Autograd stays outside the compiled part, so `retain_graph` and second derivatives work as usual.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from .. import library
from ..backend import addplug
from ..hardware.targets import DEVICE_TYPES

# One compilation serves calls of every size, so it is planned as for a large one.
_OPTIONS = {"addplug.force": True, "addplug.disable": ""}
# While one thread traces, torch refuses to run compiled functions in any other.
_LOCK = threading.RLock()


def run(definition: Any, *args: Any, **constants: Hashable) -> Any:
    """The first argument is, or starts with, a tensor on the device."""
    if not is_eager_on_device(args[0]) or is_transformed() or library.needs_grad(args):
        return definition(*args, **constants)
    if _is_in_dispatch_mode():  # Dynamo would give up on the definition for good.
        return definition(*args, **constants)
    kinds = *map(_kind, tree_leaves(args)), *constants.items()
    with _LOCK, torch.no_grad():
        compiled = _compiled(definition, (torch.are_deterministic_algorithms_enabled(), *kinds))
        return compiled(*args, **constants)


def is_eager_on_device(tensors: Any) -> bool:
    return not torch.compiler.is_compiling() and tree_leaves(tensors)[0].device.type in DEVICE_TYPES


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_in_dispatch_mode() -> bool:
    """Torch's own answer is one flag for all threads, and threads that trace can leave it set."""
    modes = torch._C._len_torch_dispatch_stack() + _len_torch_dispatch_stack_pre_dispatch()
    return modes > 0


def inclusive_scan(
    x: Tensor, dim: int, combine: str, gate: Tensor | None, starts: Tensor | None, reverse: bool
) -> Tensor:
    """`addplug::scan`, in the form that suits the way in which it is being run."""
    if is_transformed():
        return library.scan_reference(x, dim, combine, gate, starts, reverse, False)
    scan = _EagerScan.apply if is_eager_on_device(x) else library.scan
    return scan(x, dim, combine, gate, starts, reverse, False)


def _scan(x: Tensor, gate: Any, starts: Any, *, dim: int, combine: str, reverse: bool) -> Tensor:
    return library.scan(x, dim, combine, gate, starts, reverse, False)


class _EagerScan(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, dim: int, combine: str, gate: Any, starts: Any, *flags: bool) -> Tensor:
        return run(_scan, x, gate, starts, dim=dim, combine=combine, reverse=flags[0])

    setup_context = staticmethod(library.save_scan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return run(library.scan_gradients, grad, *ctx.saved_tensors, **ctx.constants)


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
    function = argument.func if isinstance(argument, functools.partial) else argument
    if isinstance(function, str | BuiltinFunctionType):
        return function
    return getattr(function, "__code__", type(function).__qualname__)


@functools.cache
def _compiled(definition: Any, kind: Hashable) -> Callable[..., Any]:
    # Dynamo keeps its cache and its record of sizes by code object and name.
    name = f"{definition.__name__}_{_compiled.cache_info().currsize}"
    copy = FunctionType(definition.__code__.replace(co_name=name), definition.__globals__)
    return torch.compile(copy, backend=addplug, options=_OPTIONS)
