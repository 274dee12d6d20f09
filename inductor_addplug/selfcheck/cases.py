"""Small programs that between them run every kernel in every dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
NUMBERS = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
ALL = (*NUMBERS, torch.bool)
ROW_DTYPES = (*FLOATS, *NUMBERS[4:], torch.uint16, torch.uint32)


@dataclass(frozen=True)
class Maker:
    """Inputs on the CPU. Unless told otherwise, a tensor is `rows` by `width`."""

    dtype: torch.dtype
    rows: int
    width: int

    def values(self, *shape: int) -> Tensor:
        shape = shape or (self.rows, self.width)
        if self.dtype.is_floating_point:
            return torch.randn(shape).to(self.dtype)
        if self.dtype == torch.bool:
            return torch.rand(shape) < 0.1
        return torch.randint(-(2**50), 2**50, shape).to(self.dtype)

    def column(self) -> Tensor:
        return self.values(self.rows, 1)

    def gates(self) -> Tensor:
        return torch.rand(self.rows, self.width).to(self.dtype)

    def index(self) -> Tensor:
        """About half of the entries name row 0."""
        return torch.randint(self.rows, (self.rows,)) * (torch.rand(self.rows) < 0.5)


@dataclass(frozen=True)
class Case:
    run: Callable[..., Any]
    inputs: Callable[[Maker], Sequence[Tensor]]
    dtypes: Sequence[torch.dtype]
    deterministic: bool = False
    is_ours: bool = False  # one of `ops`: it has no eager peer, and is judged in its own dtype


def _propagate(x: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    messages = x[source] * weight.to(x.dtype)
    return F.leaky_relu(torch.zeros_like(x).index_add(0, target, messages) + 0.5)


def _propagation(make: Maker) -> Sequence[Tensor]:
    return (
        make.values(),
        make.index(),
        make.index(),
        torch.randint(1, 5, (make.rows, 1), dtype=torch.int32),
    )


def _activations(x: Tensor, index: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    h = x[index].to(torch.promote_types(x.dtype, torch.float32)) + bias
    return F.gelu(h), torch.tanh(h), F.silu(h), F.softplus(h), F.elu(h), h.relu()


def _embedding_backward(grad: Tensor, ids: Tensor) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(grad, ids, len(ids), 1, False)


def _highest_and_total(earlier: Any, later: Any) -> tuple[Tensor, Tensor]:
    return torch.maximum(earlier[0], later[0]), earlier[1] + later[1]


def _one(make: Maker) -> Sequence[Tensor]:
    return [make.values()]


def _two(make: Maker) -> Sequence[Tensor]:
    return make.values(), make.values()


def _scattering(make: Maker) -> Sequence[Tensor]:
    return make.values(), make.index(), make.values()


def _cumsum(x: Tensor, dim: int) -> Tensor:
    return x.cumsum(dim, dtype=None if x.dtype == torch.bool else x.dtype)


CASES = {
    "add": Case(torch.add, _two, ALL),
    "add, transposed": Case(
        torch.add, lambda m: (m.values(), m.values(m.width, m.rows).t()), FLOATS
    ),
    "add, fused": Case(_activations, lambda m: (m.values(), m.index(), m.values(m.width)), FLOATS),
    "row_expand_add, value": Case(
        ops.row_expand_add, lambda m: (m.values(), m.column()), ROW_DTYPES, is_ours=True
    ),
    "row_expand_add, block": Case(
        ops.row_expand_add,
        lambda m: (m.values(), m.values(m.rows, 32 // m.dtype.itemsize)),
        ROW_DTYPES,
        is_ours=True,
    ),
    "index_put": Case(lambda x, i, rows: x.index_put((i,), rows, True), _scattering, ALL),
    "index_add_": Case(
        lambda x, i, rows: x.index_add_(0, i, rows, alpha=2),
        _scattering,
        (torch.float32, torch.int32),
    ),
    "index_add, fused": Case(_propagate, _propagation, FLOATS),
    "index_add, deterministic": Case(_propagate, _propagation, FLOATS, deterministic=True),
    "embedding backward": Case(_embedding_backward, lambda m: (m.values(), m.index()), FLOATS),
    "fetch_add": Case(
        ops.fetch_add, _scattering, (*FLOATS, torch.int32), deterministic=True, is_ours=True
    ),
    "cumsum, rows": Case(lambda x: _cumsum(x, 1), _one, ALL),
    "cumsum, rows backwards": Case(lambda x: _cumsum(x.flip(1), 1).flip(1), _one, NUMBERS),
    "cumsum, columns": Case(lambda x: _cumsum(x, 0), _one, ALL),
    "cumsum, flat": Case(lambda x: x.flatten().cumsum(0), _one, (torch.float32, torch.int64)),
    "cumsum, fused": Case(
        lambda x, i: torch.tanh(x[i]).flip(0).cumsum(0).flip(0).abs(),
        lambda m: (m.values(), m.index()),
        FLOATS,
    ),
    "cumprod": Case(lambda x: (1 + x / 64).cumprod(0), _one, (torch.float32,)),
    "cummax": Case(lambda x: tuple(x.cummax(1)), lambda m: [m.values(m.rows, 101)], ALL),
    "logcumsumexp": Case(lambda x: x.logcumsumexp(1), _one, FLOATS),
    "linear_recurrence": Case(
        lambda gate, x: ops.linear_recurrence(gate, x, 0, reverse=True),
        lambda m: (m.gates(), m.values()),
        FLOATS,
        is_ours=True,
    ),
    "scan by a function": Case(
        lambda x, y, starts: ops.scan((x, y), 0, _highest_and_total, starts=starts),
        lambda m: (*_two(m), torch.rand(m.rows) < 0.1),
        (torch.float32, torch.int32),
        is_ours=True,
    ),
}
