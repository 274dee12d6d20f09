"""Repairs to Triton's interpreter, so that it computes what a GPU would.

They are applied only under `TRITON_INTERPRET=1`, at the first compilation.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.utils._triton
import triton.language as tl
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from triton.language.extra import libdevice
from triton.runtime import interpreter

_LIBDEVICE = {
    **{
        name: getattr(torch, name)
        for name in (
            *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign"),
            *("cos", "cosh", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "floor", "fmod"),
            *("hypot", "isinf", "isnan", "lgamma", "log", "log10", "log1p", "log2", "nextafter"),
            *("pow", "rsqrt", "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
        )
    },
    "nearbyint": torch.round,
    "ilogb": lambda x: torch.frexp(x).exponent - 1,
    "ldexp": torch.ldexp,
}
_LAUNCHING = threading.Lock()  # The interpreter keeps the running program in globals.


@functools.cache
def install() -> None:
    # There is no driver to ask.
    torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None

    builder = interpreter.interpreter_builder
    # Without `debug`, assertions are skipped and a bad index reads the host's memory.
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(_apply, function))
    interpreter.ScanOps.generic_scan = _scan_by_doubling
    interpreter.ReduceOps.generic_reduce = _reduce_by_halving
    _wrap(interpreter, "_patch_lang_tensor", _allow_run_time_loop_bounds)
    _wrap(interpreter, "_convert_float", _round_to_bfloat16)
    _wrap(interpreter.InterpreterBuilder, "create_atomic_rmw", _atomic_on_dense_operands)
    _wrap(interpreter.InterpreterBuilder, "create_masked_load", _load_with_a_mask_of_bools)
    _wrap(interpreter.InterpreterBuilder, "create_masked_store", _store_of_dense_operands)
    _wrap(interpreter.GridExecutor, "__call__", _without_float_warnings)
    _wrap(interpreter.GridExecutor, "__call__", _one_at_a_time)
    _wrap(GraphLowering, "is_unspec_arg", _unless_donated)


def _unless_donated(original: Any, graph: Any, name: str) -> bool:
    """A kernel takes a 0-d CPU tensor by value. But on a CPU it may reuse a saved one's memory."""
    return original(graph, name) and not isinstance(
        graph.graph_inputs_original.get(name), ir.DonatedBuffer
    )


def _one_at_a_time(original: Any, *args: Any, **kwargs: Any) -> Any:
    with _LAUNCHING:
        return original(*args, **kwargs)


def _wrap(owner: Any, name: str, repair: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: repair(original, *args, **kwargs))


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    handle = interpreter.TensorHandle(np.array(data, order="C", ndmin=1), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)))


def _apply(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    tensors = [operand for operand in operands if isinstance(operand, tl.tensor)]
    values = [torch.tensor(o.handle.data if isinstance(o, tl.tensor) else o) for o in operands]
    result = function(*values).numpy()
    if result.dtype in (bool, np.int32):
        result_tensor = _tensor(result, tl.int1 if result.dtype == bool else tl.int32)
    else:
        result_tensor = _tensor(result.astype(tensors[0].handle.data.dtype), tensors[0].dtype)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return result_tensor if is_block else tl.tensor(result_tensor.handle, result_tensor.dtype)


def _combine(ops: Any, like: Sequence[Any], left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
    dtypes = [tensor.dtype for tensor in like] * 2
    result = ops.combine_fn.fn(*map(_tensor, [*left, *right], dtypes))
    results = [result] if isinstance(result, tl.tensor) else result
    return [np.broadcast_to(tensor.handle.data, left[0].shape) for tensor in results]


def _scan_by_doubling(ops: Any, inputs: Sequence[Any]) -> list[Any]:
    """Calls the combine function once for each doubling of the reach, not for each element."""
    arrays = [np.moveaxis(tensor.handle.data, ops.axis, 0) for tensor in inputs]
    reach = 1
    while reach < len(arrays[0]):
        joined = _combine(ops, inputs, [np.roll(a, reach, 0) for a in arrays], arrays)
        arrays = [
            np.concatenate([a[:reach], b[reach:]]) for a, b in zip(arrays, joined, strict=True)
        ]
        reach *= 2
    pairs = zip(arrays, inputs, strict=True)
    return [_tensor(np.moveaxis(array, 0, ops.axis), tensor.dtype) for array, tensor in pairs]


def _reduce_by_halving(ops: Any, inputs: Sequence[Any]) -> list[Any]:
    axis = ops.axis
    arrays = [tensor.handle.data for tensor in inputs]
    shape = [1 if axis in (None, a) else size for a, size in enumerate(arrays[0].shape)]
    arrays = [array.ravel() if axis is None else np.moveaxis(array, axis, 0) for array in arrays]
    while len(arrays[0]) > 1:
        arrays = _combine(ops, inputs, [a[::2] for a in arrays], [a[1::2] for a in arrays])
    return [
        ops.to_tensor(np.array(array.reshape(shape) if ops.keep_dims else array[0]), tensor.dtype)
        for array, tensor in zip(arrays, inputs, strict=True)
    ]


def _allow_run_time_loop_bounds(original: Any, tensor: Any, scope: Any) -> None:
    """NumPy 2.4 no longer turns an array of one element into an integer."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _round_to_bfloat16(original: Any, data: Any, source: Any, target: Any, mode: Any) -> Any:
    """The interpreter truncates; a GPU rounds to the nearest even."""
    if (source, target) != (tl.float32, tl.bfloat16):
        return original(data, source, target, mode)
    return torch.tensor(np.array(data)).bfloat16().view(torch.uint16).numpy()


def _dense(pointers: Any, values: Any, mask: Any) -> list[Any]:
    """Writes take their operands for plain arrays, which broadcast ones are not."""
    dense = [np.array(handle.data, order="C") for handle in (pointers, values, mask)]
    dense[2] = dense[2].astype(bool)
    return list(map(interpreter.TensorHandle, dense, (pointers.dtype, values.dtype, tl.int1)))


def _atomic_on_dense_operands(original: Any, builder: Any, op: Any, *operands: Any) -> Any:
    return original(builder, op, *_dense(*operands[:3]), *operands[3:])


def _store_of_dense_operands(original: Any, builder: Any, *operands: Any) -> Any:
    return original(builder, *_dense(*operands[:3]), *operands[3:])


def _load_with_a_mask_of_bools(
    original: Any, builder: Any, pointers: Any, mask: Any, *args: Any
) -> Any:
    """A mask that was joined with a comparison of scalars holds integers."""
    flags = interpreter.TensorHandle(mask.data.astype(bool), tl.int1)
    return original(builder, pointers, flags, *args)


def _without_float_warnings(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Masked-off lanes compute on filler, and may divide by zero."""
    with np.errstate(all="ignore"):
        return original(*args, **kwargs)
