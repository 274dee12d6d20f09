"""All that a call can reach, through containers, attributes, closures and globals."""

import contextlib
import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_SHARED = type, ModuleType, logging.Logger  # Each leads to much of the process.


def walk(root: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[str, Any]]:
    """Each object once, with the shortest path to it. A plain value comes wherever it is held."""
    waiting, seen = deque([("", root)]), {}
    while waiting:
        path, value = waiting.popleft()
        if type(value) in _PLAIN:
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value  # While it is held, nothing else can get its id.
            yield path, value
            if enters(value):
                waiting.extend((f"{path}/{key}", member) for key, member in _members(value))


def tensors_in(root: Any) -> dict[str, Tensor]:
    return {path: value for path, value in walk(root) if isinstance(value, Tensor)}


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    is_torchs_own = str(type(value).__module__).startswith("torch._")
    if isinstance(value, _SHARED) or (is_torchs_own and not isinstance(value, nn.Module)):
        return
    if isinstance(value, dict):
        for position, (key, member) in enumerate(list(value.items())):
            yield repr(key) if type(key) in _PLAIN else position, member
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(list(value))
    elif isinstance(value, Tensor):
        yield "grad", value.grad if value.is_leaf else None
    elif isinstance(value, MethodType):
        yield from {"self": value.__self__, "function": value.__func__}.items()
    elif isinstance(value, functools.partial):
        yield from enumerate([value.func, value.args, value.keywords])
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, nn.Module):
        yield "forward", type(value).forward
    elif dataclasses.is_dataclass(value):  # It may have slots.
        yield from ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    if isinstance(attributes := getattr(value, "__dict__", None), dict):
        yield "attributes", attributes


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    if function.__globals__.get("__name__", "").startswith("torch."):
        return  # A wrapper of torch's has the user's function among its attributes.
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    yield from ((name, function.__globals__.get(name)) for name in _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
