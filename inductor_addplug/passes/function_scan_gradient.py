"""The gradient of `associative_scan` in linear time and memory, by the adjoint method.

A scan computes `y[t] = f(y[t-1], x[t])`. The total gradient of each result, its adjoint, obeys
`adjoint[t] = grad[t] + adjoint[t+1] @ jacobian[t+1]`, where `jacobian` is that of `f` by its
earlier state. That is a linear recurrence, and so another scan, from the far end.

Torch 2.11 takes quadratic memory and leaves out the terms that couple the values of a state.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.utils import redirect_to_mode
from torch.fx import Node
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from .. import library
from ..graph.captured import example, is_plain
from ..graph.nodes import accumulator_type
from ..traced_scan import Combine, is_traced_scan, set_gradient

# At (i, j) stands the derivative of value i of the new state by value j of the earlier one.
# Those that the function does not use are left out.
Jacobian = dict[tuple[int, int], Tensor]


def differentiate_by_adjoints(node: Node, forward_mode: bool) -> None:
    """Our gradient has derivatives of any order, but none in forward mode or under `torch.func`."""
    is_torchs = node.target is associative_scan_op and not node.kwargs
    if forward_mode or not (is_torchs or is_traced_scan(node)):
        return
    tensors = [one for one in map(example, node.all_input_nodes) if isinstance(one, Tensor)]
    is_real = all(is_plain(one) and not one.is_complex() for one in tensors)
    if is_real and any(one.requires_grad for one in tensors):
        _allow_in_checkpoints()
        if is_torchs:
            node.target = scan_with_gradient
        else:
            set_gradient(node, _Scan.apply)


@functools.cache
def _allow_in_checkpoints() -> None:
    """Checkpointing watches operators through two modes, for which torch's scan has no rule."""
    for mode in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        if mode not in associative_scan_op.python_key_table:
            redirect_to_mode(associative_scan_op, mode)


def scan_with_gradient(combine: Combine, xs: Sequence[Tensor], outside: Sequence[Any]) -> Any:
    """`associative_scan_op`, which runs along the first axis."""
    # The Jacobian is taken element by element, so the values of a state must have one shape.
    rank = max(x.ndim for x in xs)
    aligned = [x[(slice(None), *[None] * (rank - x.ndim))] for x in xs]
    operands = *torch.broadcast_tensors(*aligned), *outside
    plain = [one.detach() if isinstance(one, Tensor) else one for one in operands]
    ys = associative_scan_op(combine, plain[: len(xs)], tuple(plain[len(xs) :]))
    ys = _Scan.apply(combine, 0, ys, *operands)
    parts = (y[tuple(map(slice, like.shape))] for y, like in zip(ys, aligned, strict=True))
    return tuple(part.view(x.shape) for part, x in zip(parts, xs, strict=True))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, combine: Combine, dim: int, results: Sequence[Tensor], *operands: Any
    ) -> tuple[Tensor, ...]:
        ys = tuple(y.detach() for y in results)
        ctx.combine, ctx.dim, ctx.count = combine, dim, len(ys)
        ctx.numbers = [None if isinstance(one, Tensor) else one for one in operands]
        ctx.save_for_backward(*ys, *(one if isinstance(one, Tensor) else None for one in operands))
        # A result that nothing uses, such as the product of a recurrence's gates, costs no scan.
        ctx.set_materialize_grads(False)
        return ys

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = ctx.count, ctx.saved_tensors
        operands = [n if t is None else t for t, n in zip(saved[count:], ctx.numbers, strict=True)]
        steps = _Steps(ctx.combine, ctx.dim, saved[:count], operands)
        adjoints = _adjoints(steps.jacobian(), grads, ctx.dim)
        found = steps.pull_back(adjoints, ctx.needs_input_grad[3:])
        return None, None, None, *found


class _Steps:
    """Every step `f(y[t-1], x[t])` at once, for autograd to differentiate."""

    def __init__(
        self, combine: Combine, dim: int, ys: Sequence[Tensor], operands: Sequence[Any]
    ) -> None:
        xs, self.count, self.builds_graph = operands[: len(ys)], len(ys), torch.is_grad_enabled()
        times = torch.arange(xs[0].shape[dim], device=xs[0].device)
        self.is_first = (times == 0)[(..., *[None] * (xs[0].ndim - 1 - dim))]
        # The first step has no earlier state. It is given one that is valid, and is masked later.
        earlier = [
            torch.where(self.is_first, x, library.shifted(y, dim, 0))
            for x, y in zip(xs, ys, strict=True)
        ]
        with torch.enable_grad():
            self.earlier = [self._variable(_widened(one)) for one in earlier]
            later = [*map(_widened, xs), *operands[self.count :]]
            self.operands = [self._variable(one) for one in later]
            self.results = combine(*self.earlier, *self.operands)

    def _variable(self, value: Any) -> Any:
        """The same value, as an input of its own to differentiate by."""
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        is_followed = self.builds_graph and value.requires_grad
        return value.view_as(value) if is_followed else value.detach().requires_grad_()

    def _derivatives(self, weights: dict[int, Tensor], by: dict[int, Tensor]) -> dict[int, Tensor]:
        """The gradient of the results, weighted and summed, by each input that they depend on."""
        live = [i for i in weights if self.results[i].requires_grad]
        if not live or not by:
            return {}
        found = torch.autograd.grad(
            [self.results[i] for i in live],
            [*by.values()],
            [weights[i].to(self.results[i].dtype) for i in live],
            retain_graph=True,
            create_graph=self.builds_graph,
            allow_unused=True,
        )
        return {j: one for j, one in zip(by, found, strict=True) if one is not None}

    def jacobian(self) -> Jacobian:
        floats = {j: one for j, one in enumerate(self.earlier) if one.requires_grad}
        rows = {i: self._derivatives({i: torch.ones_like(self.results[i])}, floats) for i in floats}
        return {(i, j): entry for i, row in rows.items() for j, entry in row.items()}

    def pull_back(self, adjoints: dict[int, Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the operands. The first result is the first input itself."""
        weights = {i: one.masked_fill(self.is_first, 0) for i, one in adjoints.items()}
        by = {j: one for j, one in enumerate(self.operands) if wanted[j]}
        found = self._derivatives(weights, by)
        for j in range(self.count):
            if j in by and (j in found or j in adjoints):
                found[j] = torch.where(self.is_first, adjoints.get(j, 0), found.get(j, 0))
        return [found.get(j) for j in range(len(self.operands))]


def _widened(x: Tensor) -> Tensor:
    return x.to(accumulator_type(x.dtype)) if x.is_floating_point() else x


def _adjoints(jacobian: Jacobian, grads: Sequence[Tensor | None], dim: int) -> dict[int, Tensor]:
    """Block substitution: each group of values takes one scan, given the groups that read it."""
    adjoints: dict[int, Tensor] = {}
    for group in _coupled_groups(jacobian, len(grads)):
        sources = {j: _widened(grad) for j in group if (grad := grads[j]) is not None}
        for i, j in itertools.product(adjoints, group):
            if (i, j) in jacobian:
                passed = library.shifted(jacobian[i, j] * adjoints[i], dim, 0, reverse=True)
                sources[j] = sources[j] + passed if j in sources else passed
        if sources:
            adjoints |= _solve(group, jacobian, sources, dim)
    return adjoints


def _coupled_groups(jacobian: Jacobian, count: int) -> Iterator[list[int]]:
    """The strongly connected components of the values. Each comes before those that it reads."""
    reads = [{i} | {j for reader, j in jacobian if reader == i} for i in range(count)]
    for between, i in itertools.product(range(count), repeat=2):  # This is Warshall's closure.
        if between in reads[i]:
            reads[i] |= reads[between]
    for i in sorted(range(count), key=lambda i: -len(reads[i])):
        group = [j for j in range(count) if reads[j] == reads[i]]
        if i == group[0]:
            yield group


def _solve(
    group: list[int], jacobian: Jacobian, sources: dict[int, Tensor], dim: int
) -> dict[int, Tensor]:
    if len(group) == 1:
        (j,) = group
        if (j, j) not in jacobian:
            return sources
        gate = jacobian[j, j].to(sources[j].dtype)
        return {j: library.scan(sources[j], dim, "sum", gate, None, True, True)}

    # Each step is an affine map of the adjoints, held as the rows of [matrix | offset].
    dtype = max((one.dtype for one in sources.values()), key=lambda dtype: dtype.itemsize)
    zero = torch.zeros_like(next(iter(sources.values())))
    maps = []
    for j in group:
        maps += [library.shifted(jacobian.get((i, j), zero), dim, 0, reverse=True) for i in group]
        maps.append(sources.get(j, zero))
    maps = [one.to(dtype).movedim(dim, 0).flip(0).contiguous() for one in maps]
    offsets = scan_with_gradient(_compose(len(group)), maps, ())[len(group) :: len(group) + 1]
    return {j: offset.flip(0).movedim(0, dim) for j, offset in zip(group, offsets, strict=True)}


def _compose(size: int) -> Combine:
    def compose(*cells: Tensor) -> list[Tensor]:
        rows = [cells[start : start + size + 1] for start in range(0, len(cells), size + 1)]
        first, then, composed = rows[:size], rows[size:], []
        for row, column in itertools.product(then, range(size + 1)):
            terms = [row[k] * first[k][column] for k in range(size)]
            terms += [row[size]] if column == size else []
            composed.append(sum(terms[1:], terms[0]))
        return composed

    return compose
