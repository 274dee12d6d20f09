"""The functions that are timed. Each maker returns one, and its arguments on the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, rand, randint, randn

from inductor_addplug import ops

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]

NODES, EDGES = 170_000, 2_300_000


def with_hubs(rows: int, count: int) -> Tensor:
    """About one index in fifty names the busiest row."""
    return torch.randperm(rows)[(rand(count) ** 3 * rows).long().clamp(max=rows - 1)]


def aggregate(x: Tensor, source: Tensor, destination: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add(0, destination, x[source] * weight[:, None]).relu()


def graph(width: int, dtype: torch.dtype = torch.float32) -> Case:
    edges = with_hubs(NODES, EDGES), with_hubs(NODES, EDGES), rand(EDGES, dtype=dtype)
    return aggregate, (randn(NODES, width, dtype=dtype), *edges)


def sum_rows(rows: int, entries: int, *width: int, dtype: torch.dtype = torch.float32) -> Case:
    def fn(index: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(rows, *width).index_add(0, index, values)

    return fn, (randint(rows, (entries,)), rand(entries, *width, dtype=dtype))


def running_sum(dim: int, *shape: int, dtype: torch.dtype = torch.float32) -> Case:
    return lambda x: (x * 2).cumsum(dim).relu(), (randn(shape, dtype=dtype),)


def scan_with(dim: int, restarts: bool = False, **options: bool) -> Case:
    def fn(x: Tensor, starts: Tensor) -> Tensor:
        return ops.scan(x, dim, starts=starts if restarts else None, **options)

    x = randn(8, 4096, 1024)
    return fn, (x, rand(x.shape[dim]) < 0.01)


def recurrence(dim: int, *shape: int) -> Case:
    gate, x = rand(shape).requires_grad_(), randn(shape).requires_grad_()
    return lambda gate, x: ops.linear_recurrence(gate, x, dim), (gate, x)


def slots_by_fetch_add(experts: int, tokens: int) -> Case:
    def fn(expert: Tensor) -> Tensor:
        return ops.fetch_add(expert.new_zeros(experts, dtype=torch.int32), expert, 1)

    return fn, (randint(experts, (tokens,)),)


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def halves(*shape: int) -> Tensor:
    return randn(shape, dtype=bfloat16)


# Plain PyTorch, timed in every mode. Names that start with "deterministic" run in that mode.
PLAIN: dict[str, Callable[[], Case]] = {
    "add, dense, bf16": lambda: (add, (halves(8192, 8192), halves(8192, 8192))),
    "add, odd size, bf16": lambda: (add, (halves(8191, 8191), halves(8191, 8191))),
    "add, one value a row, bf16": lambda: (add, (halves(2047, 50_257), halves(2047, 1))),
    "graph, width 16": lambda: graph(16),
    "graph, width 128": lambda: graph(128),
    "graph, width 128, bf16": lambda: graph(128, bfloat16),
    "deterministic graph, width 128": lambda: graph(128),
    "index_add, 1M x 128": lambda: sum_rows(50_000, 2**20, 128),
    "index_add, 1M x 128, bf16": lambda: sum_rows(50_000, 2**20, 128, dtype=bfloat16),
    "histogram, 16M into 256": lambda: sum_rows(256, 2**24),
    "cumsum, columns": lambda: running_sum(0, 8192, 4096),
    "cumsum, time axis, bf16": lambda: running_sum(1, 8, 4096, 1024, dtype=bfloat16),
    "cumsum, rows": lambda: running_sum(1, 4096, 8192),
    "cumsum, flat": lambda: running_sum(0, 2**26),
}

# Our own operators, which have no peer. Those whose inputs need gradients include backward.
OPERATORS: dict[str, Callable[[], Case]] = {
    "ops.add, axis=1, bf16": lambda: (
        lambda x, y: ops.add(x, y, axis=1),
        (halves(64, 256, 64, 63), halves(256, 64)),
    ),
    "ops.row_expand_add, block, bf16": lambda: (
        ops.row_expand_add,
        (halves(16_384, 4096), halves(16_384, 16)),
    ),
    "ops.fetch_add, 256K tokens, 64 experts": lambda: slots_by_fetch_add(64, 2**18),
    **{
        f"ops.scan, dim {dim}, {name}": lambda dim=dim, options=options: scan_with(dim, **options)
        for dim in (1, 2)
        for name, options in {
            "plain": {},
            "starts": {"restarts": True},
            "exclusive": {"exclusive": True},
            "reverse": {"reverse": True},
        }.items()
    },
    "ops.linear_recurrence, (8, 4096, 768), dim 1": lambda: recurrence(1, 8, 4096, 768),
    "ops.linear_recurrence, (8, 768, 4096), dim 2": lambda: recurrence(2, 8, 768, 4096),
}
