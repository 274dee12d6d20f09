"""The user's state before the first call: to put it back, and to see what a call changed."""

import operator
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .reach import tensors_in, walk

_CODE = nn.Module, FunctionType, MethodType, partial


class Snapshot:
    """Its copies are in the host's memory, so that they take none of the device's."""

    def __init__(self, fn: Any, arguments: Any) -> None:
        self._root = arguments, fn
        found = dict(walk(self._root))
        self.tensors = {path: x for path, x in found.items() if isinstance(x, Tensor)}
        if any(map(nn.parameter.is_lazy, self.tensors.values())):
            raise ValueError("a lazy module has no weights yet: call it once before compare")
        self.devices = {tensor.device for tensor in self.tensors.values()}
        self.histories = {tensor.grad_fn for tensor in self.tensors.values()}
        self._leaves = [(x, x.requires_grad, x.grad) for x in self.tensors.values() if x.is_leaf]
        self._views = {id(x): (x, x.data) for x in _with_memory(self.tensors.values())}
        memories = {_address(view): view for _, view in self._views.values()}
        self._memories = {
            address: (_bytes(view), _bytes(view).to("cpu", copy=True))
            for address, view in memories.items()
        }
        # Only these containers are surely the call's own. Others may be in use elsewhere.
        owned = [vars(x) for x in found.values() if isinstance(x, nn.Module | Optimizer)]
        self._attributes = _containers(owned, lambda x: isinstance(x, dict | list | tuple))
        self._arguments = _containers(arguments, lambda x: not isinstance(x, _CODE))
        self._reseeds = list(_reseeds(self.devices, found.values()))

    def restore(self) -> None:
        """It writes only what has changed, since some memory is read-only."""
        for undo in [*self.between_steps(), *_refills(self._attributes)]:
            undo()
        for address in self._written():
            memory, saved = self._memories[address]
            memory.copy_(saved)
        for tensor, requires_grad, grad in self._leaves:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if tensor.grad is not grad:
                tensor.grad = grad
        for reseed in self._reseeds:
            reseed()

    def between_steps(self) -> list[Callable[[], Any]]:
        """What must be undone after each call like the last, so that the next does the same work.

        Values may change, as in any loop. But a call may also have replaced a part of an argument,
        reshaped a tensor, or given one a history that leads into a graph which backward frees.
        """
        moved = [(x, view) for x, view in self._views.values() if _layout(x) != _layout(view)]
        return [
            *_refills(self._arguments),
            *(partial(setattr, tensor, "data", view) for tensor, view in moved),
            *(x.detach_ for x, *_ in self._leaves if not x.is_leaf and x._base is None),
        ]

    def changed(self) -> dict[str, Tensor]:
        """The tensors that are new, or whose memory was written to, by their paths."""
        untouched = self._memories.keys() - self._written()
        now = tensors_in(self._root)
        return {
            path: tensor
            for path, tensor in now.items()
            if any(_address(dense) not in untouched for dense in _with_memory([tensor]))
        }

    def _written(self) -> list[tuple[torch.device, int]]:
        pairs = self._memories.items()
        return [address for address, (now, saved) in pairs if not torch.equal(now.cpu(), saved)]


def _with_memory(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """A subclass that wraps other tensors has no memory, but they are among its attributes."""
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            continue
        if tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
            continue
        if tensor.layout == torch.strided:
            yield tensor
        else:
            yield tensor._values() if tensor.is_sparse else tensor.detach().values()


def _address(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage()._cdata


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return _address(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _bytes(tensor: Tensor) -> Tensor:
    """Bytes compare equal where they hold NaN, and can be written where a view overlaps itself."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _containers(root: Any, enters: Callable[[Any], bool]) -> list[tuple[Any, list[Any]]]:
    return [(x, _contents(x)) for _, x in walk(root, enters) if isinstance(x, dict | list)]


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refills(containers: list[tuple[Any, list[Any]]]) -> Iterator[Callable[[], None]]:
    for container, contents in containers:
        now = _contents(container)
        if len(now) != len(contents) or any(map(operator.is_not, now, contents)):
            yield partial(_refill, container, contents)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
        return
    for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
        container[key] = value


def _reseeds(devices: set[torch.device], found: Iterable[Any]) -> Iterator[Callable[[], None]]:
    yield partial(random.setstate, random.getstate())
    yield partial(np.random.set_state, np.random.get_state())
    for generator in [torch.default_generator, *found]:
        if isinstance(generator, torch.Generator):
            yield partial(generator.set_state, generator.get_state())
    if torch.cuda.is_available():  # The function may make its tensors there itself.
        devices = devices | {torch.device("cuda", torch.cuda.current_device())}
    for device in devices:
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            yield partial(module.set_rng_state, module.get_rng_state(device), device)
