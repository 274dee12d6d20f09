"""What a step yields, and how far one backend's results lie from the other's."""

import math
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .reach import walk
from .snapshot import Snapshot
from .steps import Step

Results = dict[str, dict[Any, Tensor]]

_ELEMENTS_AT_ONCE = 2**22  # Whole tensors in double precision might not fit in memory.


def results_of(step: Step, snapshot: Snapshot) -> Results:
    """Copies, because the next call may use the same memory."""
    returned = step.forward()
    outputs = dict(_numbers(returned))
    gradients = {leaf: _on_host(gradient) for leaf, gradient in step.backward(returned).items()}
    updates = {path: _on_host(tensor) for path, tensor in snapshot.changed().items()}
    return {"outputs": outputs, "updates": updates, "gradients": gradients}


def differences(stock: Results, ours: Results, before: Mapping[str, Tensor]) -> dict[str, float]:
    """`before` has the values of the tensors that only one backend has updated."""

    def pair(kind: str, key: Any) -> tuple[Tensor | None, Tensor | None]:
        want, got = stock[kind].get(key), ours[kind].get(key)
        absent = None
        if kind == "gradients":
            absent = torch.zeros_like(got if want is None else want)
        elif kind == "updates" and key in before:
            absent = _on_host(before[key])
        return absent if want is None else want, absent if got is None else got

    def apart(kind: str) -> float:
        pairs = [pair(kind, key) for key in stock[kind] | ours[kind]]
        # A large output must not hide a small one. But a gradient that should vanish holds only
        # noise, so it is judged with the others.
        return max(distance([one]) for one in pairs) if kind == "outputs" else distance(pairs)

    return {kind: apart(kind) for kind in stock if stock[kind] or ours[kind]}


def distance(pairs: list[tuple[Tensor | None, Tensor | None]]) -> float:
    """The relative distance of all floats as one vector, or the share of unequal integers."""
    apart = whole = unequal = 0.0
    for want, got in pairs:
        if want is None or got is None or (want.shape, want.dtype) != (got.shape, got.dtype):
            return math.inf
        if not (want.is_floating_point() or want.is_complex()):
            unequal = max(unequal, int((want != got).sum()) / max(want.numel(), 1))
            continue
        wide = torch.complex128 if want.is_complex() else torch.float64
        for pieces in zip(
            *(x.flatten().split(_ELEMENTS_AT_ONCE) for x in (want, got)), strict=True
        ):
            a, b = (piece.to(wide) for piece in pieces)
            gaps = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b)
            if not gaps.isfinite().all():
                return math.inf
            apart = math.hypot(apart, gaps.norm())
            whole = math.hypot(whole, a[a.isfinite()].norm())
    return max(unequal, apart and (apart / whole if whole else math.inf))


def _numbers(returned: Any) -> Iterator[tuple[str, Tensor]]:
    for path, value in walk(returned):
        if isinstance(value, Tensor):
            yield path, _on_host(value)
        elif isinstance(value, Number | np.ndarray) and np.asarray(value).dtype.kind in "biufc":
            yield path, torch.from_numpy(np.array(value))


def _on_host(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to("cpu", copy=True)
    return torch.nested.to_padded_tensor(copy, 0) if copy.is_nested else copy.to_dense()
