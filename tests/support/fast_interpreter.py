"""Caches the bookkeeping of Triton's interpreter, which would take half of the tests' time."""

import triton.language as tl
from triton.runtime import interpreter

from inductor_addplug.workarounds.interpreter import _wrap


def install():
    patched = set()
    numpy_types = {}
    block_types = {}
    tensors = {}

    def launch(original, *args, **kwargs):
        patched.clear()
        return original(*args, **kwargs)

    def patch_language(original, function):
        if id(function.__globals__) in patched:
            return None  # Only a launch's first call uses the result.
        patched.add(id(function.__globals__))
        return original(function)

    def numpy_type(original, dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = original(dtype)
        return numpy_types[dtype.name]

    def block_type(original, block, element, shape):
        key = element.name, *map(int, shape)
        if key not in block_types:
            original(block, element, shape)
            block_types[key] = vars(block).copy()
        vars(block).update(block_types[key])

    def tensor(original, value, handle, type):
        if type.name not in tensors:
            original(value, None, type)
            tensors[type.name] = vars(value).copy()
        vars(value).update(tensors[type.name], handle=handle)

    _wrap(interpreter.GridExecutor, "__call__", launch)
    _wrap(interpreter, "_patch_lang", patch_language)
    _wrap(interpreter, "_get_np_dtype", numpy_type)
    _wrap(tl.block_type, "__init__", block_type)
    _wrap(tl.tensor, "__init__", tensor)
