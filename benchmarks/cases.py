"""The operators that are timed. A `seam` marks where the unfused mode cuts a function apart."""

from collections.abc import Callable

import torch
from inputs import EDGES, NODES, Case, Inputs
from torch import Tensor, bfloat16, float32

from inductor_addplug import ops

Seam = Callable[[], None]


def _joined() -> None:
    pass


def aggregate(
    x: Tensor, source: Tensor, destination: Tensor, weight: Tensor, seam: Seam = _joined
) -> Tensor:
    messages = x[source] * weight[:, None]
    seam()
    total = torch.zeros_like(x).index_add(0, destination, messages)
    seam()
    return total.relu()


def adjacency(x: Tensor, source: Tensor, destination: Tensor, weight: Tensor) -> Tensor:
    """The same edges as a CSR matrix with 32-bit indices, the form that cuSPARSE wants."""
    rows, order = destination.int().sort()
    bounds = torch.arange(len(x) + 1, dtype=rows.dtype, device=rows.device)
    starts = torch.searchsorted(rows, bounds, out_int32=True)
    return torch.sparse_csr_tensor(
        starts, source[order].int(), weight[order], (len(x), len(x)), check_invariants=False
    )


def graph(
    make: Inputs, width: int, dtype: torch.dtype = float32, scale: float = 1, skew: float = 3
) -> Case:
    def by_columns(x: Tensor, *edges: Tensor) -> Tensor:
        """All the float64 messages of a large graph would not fit in memory."""
        return torch.cat([aggregate(part, *edges) for part in x.split(16, 1)], 1)

    nodes, edges = round(NODES * scale), round(EDGES * scale)
    ends = make.indices(nodes, edges, skew=3), make.indices(nodes, edges, skew=skew)
    x, weight = make.normal(nodes, width, dtype=dtype), make.uniform(edges, dtype=dtype)
    return Case(aggregate, (x, *ends, weight), by_columns)


def sum_rows(
    make: Inputs, rows: int, entries: int, *width: int, dtype: torch.dtype = float32
) -> Case:
    def fn(index: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(shape).index_add(0, index, values)

    shape = [*map(make.size, (rows, *width))]
    return Case(fn, (make.indices(rows, entries), make.uniform(entries, *width, dtype=dtype)))


def running_sum(make: Inputs, dim: int, *shape: int, dtype: torch.dtype = float32) -> Case:
    def fn(x: Tensor, seam: Seam = _joined) -> Tensor:
        x = x * 2
        seam()
        x = x.cumsum(dim)
        seam()
        return x.relu()

    return Case(fn, (make.normal(*shape, dtype=dtype),))


def _halves(make: Inputs, *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(make.normal(*shape, dtype=bfloat16) for shape in shapes)


def add(make: Inputs, *shapes: tuple[int, ...]) -> Case:
    return Case(lambda x, y: x + y, _halves(make, *shapes))


def add_at_axis(make: Inputs) -> Case:
    args = _halves(make, (64, 256, 64, 63), (256, 64))
    return Case(lambda x, y: ops.add(x, y, axis=1), args, lambda x, y: x + y[..., None])


def add_block(make: Inputs) -> Case:
    def reference(tile: Tensor, block: Tensor) -> Tensor:
        return tile + block[:, torch.arange(tile.shape[1], device=tile.device) % block.shape[1]]

    return Case(ops.row_expand_add, _halves(make, (16_384, 4096), (16_384, 16)), reference)


def slots(make: Inputs, experts: int, tokens: int) -> Case:
    def fn(expert: Tensor) -> Tensor:
        return ops.fetch_add(expert.new_zeros(experts, dtype=torch.int32), expert, 1)

    def reference(expert: Tensor) -> Tensor:
        return torch.cat([torch.arange(n) for n in expert.bincount().tolist()]).to(expert.device)

    return Case(fn, (make.indices(experts, tokens),), reference, any_order=True)


def scan(make: Inputs, dim: int, form: str) -> Case:
    def fn(x: Tensor, starts: Tensor) -> Tensor:
        restarts = starts if form == "starts" else None
        return ops.scan(
            x, dim, starts=restarts, exclusive=form == "exclusive", reverse=form == "reverse"
        )

    def reference(x: Tensor, starts: Tensor) -> Tensor:
        if form == "reverse":
            return x.flip(dim).cumsum(dim).flip(dim)
        cuts = starts.nonzero().flatten().tolist() if form == "starts" else []
        sums = torch.cat([run.cumsum(dim) for run in x.tensor_split(cuts, dim)], dim)
        return sums - x if form == "exclusive" else sums

    shape = 8, 4096, 1024
    return Case(fn, (make.normal(*shape), make.uniform(shape[dim]) < 0.01), reference)


def recurrence(make: Inputs, dim: int, *shape: int) -> Case:
    def reference(gate: Tensor, x: Tensor) -> Tensor:
        states = [0]
        for keep, new in zip(gate.unbind(dim), x.unbind(dim), strict=True):
            states.append(keep * states[-1] + new)
        return torch.stack(states[1:], dim)

    args = make.uniform(*shape).requires_grad_(), make.normal(*shape).requires_grad_()
    return Case(lambda gate, x: ops.linear_recurrence(gate, x, dim), args, reference)
