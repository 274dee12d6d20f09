"""Our own ATen-level operators: schemas, plain references and gradients.

Under the plugin the families lower them to templates. Anywhere else these references run.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import monoids
from .graph.nodes import accumulator_type
from .monoids import EagerArithmetic, State, identity_of


def needs_grad(values: Any) -> bool:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def one_step_padding(rank: int, dim: int, at_end: bool) -> list[int]:
    return [0, 0] * (rank - 1 - dim) + [int(not at_end), int(at_end)]


def shifted(x: Tensor, dim: int, fill: Any, reverse: bool = False) -> Tensor:
    """`x` moved one step along `dim`, with `fill` in the place that opens."""
    padded = torch.constant_pad_nd(x, one_step_padding(x.ndim, dim, reverse), fill)
    return padded.narrow(dim, int(reverse), x.shape[dim])


def scan_by_doubling(combine: Callable[[State, State], State], xs: State, dim: int) -> State:
    """Hillis and Steele's scan, in plain tensor operations."""
    length, reach = xs[0].shape[dim], 1
    while reach < length:
        earlier = [x.narrow(dim, 0, length - reach) for x in xs]
        later = [x.narrow(dim, reach, length - reach) for x in xs]
        pairs = zip(xs, combine(earlier, later), strict=True)
        xs = [torch.cat([x.narrow(dim, 0, reach), rest.to(x.dtype)], dim) for x, rest in pairs]
        reach *= 2
    return xs


def scan_reference(
    x: Tensor,
    dim: int,
    combine: str,
    gate: Tensor | None,
    starts: Tensor | None,
    reverse: bool,
    lagged: bool,
) -> Tensor:
    """An inclusive scan by a named combiner, or with a gate, `h[t] = gate[t] * h[t-1] + x[t]`.

    `gate` and `starts` have the shape of `x`; if `lagged`, each step reads them one step back.
    Direction and lag are arguments because autograd would save flipped and shifted copies.
    """
    monoid = monoids.of_scan(combine, x.dtype, gate is not None, starts is not None)
    operands = [tensor for tensor in (x, gate, starts) if tensor is not None]
    xs = list(map(Tensor.to, operands, monoid.dtypes))
    xs = [tensor.flip(dim) if reverse else tensor for tensor in xs]
    xs[1:] = [shifted(tensor, dim, 0) if lagged else tensor for tensor in xs[1:]]
    result = scan_by_doubling(functools.partial(monoid.combine, EagerArithmetic()), xs, dim)[0]
    return (result.flip(dim) if reverse else result).to(x.dtype, copy=True)


@functools.cache
def _warn_of_references(device_type: str) -> None:
    if device_type == "cuda":
        warnings.warn(
            "An operator of inductor_addplug.ops is running its plain reference on a GPU, which is "
            "many times slower than its kernel. To get the kernel in compiled code, pass "
            "backend='addplug' to torch.compile, or set ADDPLUG=1, and disable no family.",
            stacklevel=1,
        )


@torch.library.custom_op("addplug::scan", mutates_args=())
def _scan(
    x: Tensor,
    dim: int,
    combine: str,
    gate: Tensor | None,
    starts: Tensor | None,
    reverse: bool,
    lagged: bool,
) -> Tensor:
    _warn_of_references(x.device.type)
    return torch.empty_like(x).copy_(scan_reference(x, dim, combine, gate, starts, reverse, lagged))


scan = torch.ops.addplug.scan.default
_scan.register_fake(lambda x, *_: torch.empty_like(x))


def save_scan(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, dim, combine, gate, starts, reverse, lagged = inputs
    ctx.constants = {"dim": dim, "combine": combine, "reverse": reverse, "lagged": lagged}
    ctx.save_for_backward(x, gate, starts, output)


def scan_gradients(
    grad: Tensor,
    x: Tensor,
    gate: Tensor | None,
    starts: Tensor | None,
    y: Tensor,
    *,
    dim: int,
    combine: str,
    reverse: bool,
    lagged: bool,
) -> tuple[Tensor | None, ...]:
    """Each step is `y[t] = f(y[t-1], x[t])`, so its gradient is a recurrence from the far end."""
    if lagged:
        gate, starts = (t if t is None else shifted(t, dim, 0, reverse) for t in (gate, starts))
    wide = accumulator_type(x.dtype)
    fill = identity_of(combine, wide)
    previous = shifted(y, dim, fill, reverse)
    if starts is not None:
        previous = previous.masked_fill(starts, fill)
    by_previous, by_x = (gate, None) if gate is not None else _partials(combine, previous, x, y)
    total = scan(grad.to(wide), dim, "sum", by_previous, starts, not reverse, True)
    grad_x = (total if by_x is None else total * by_x).to(x.dtype)
    grad_gate = None if gate is None else (total * previous).to(gate.dtype)
    if lagged and grad_gate is not None:
        grad_gate = shifted(grad_gate, dim, 0, not reverse)
    return grad_x, None, None, grad_gate, None, None, None


_scan.register_autograd(
    lambda ctx, grad: scan_gradients(grad, *ctx.saved_tensors, **ctx.constants),
    setup_context=save_scan,
)


def _partials(combine: str, previous: Tensor, x: Tensor, y: Tensor) -> tuple[Any, Any]:
    """Of one step's result by the previous result and by `x`. None stands for one."""
    if combine == "sum":
        return None, None
    if combine == "prod":
        return x, previous
    if combine == "logsumexp":
        level = y.to(accumulator_type(y.dtype)).masked_fill(y == -math.inf, 0)
        return (previous - level).exp(), (x - level).exp()
    wins = (x >= previous if combine == "max" else x <= previous) | x.isnan()
    return (~wins).to(x.dtype), wins


torch.library.define("addplug::cumprod", "(Tensor x, int dim, ScalarType dtype) -> Tensor")


@torch.library.impl("addplug::cumprod", "CompositeImplicitAutograd")
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """`cumprod`, whose gradient is one scan and exact where `x` has zeros."""
    return scan(x.to(dtype), dim % x.ndim, "prod", None, None, False, False).contiguous()


cumprod = torch.ops.addplug.cumprod.default


def _ranks_in_index_order(target: Tensor, index: Tensor) -> Tensor:
    _warn_of_references(index.device.type)
    if ((index < 0) | (index >= len(target))).any():
        raise IndexError(f"fetch_add: `index` is out of bounds for {len(target)} rows")
    rows, order = index.sort(stable=True)
    in_order = torch.arange(len(index), device=index.device) - torch.searchsorted(rows, rows)
    return torch.empty_like(in_order).index_put_((order,), in_order)


@torch.library.custom_op("addplug::rank", mutates_args=())
def _rank(target: Tensor, index: Tensor) -> Tensor:
    """For each entry, how many entries for the same row of `target` run before it."""
    return _ranks_in_index_order(target, index)


rank = torch.ops.addplug.rank.default
_rank.register_fake(lambda target, index: index.new_empty(index.shape, dtype=torch.int64))


@torch.library.custom_op("addplug::replay", mutates_args=())
def _serial_fetch_add(target: Tensor, index: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Adds entries one at a time to a copy. For each: what it found, and its row's last entry."""
    ranks = _ranks_in_index_order(target, index)
    totals, found, last = (
        target.clone(),
        values.new_empty(values.shape),
        ranks.new_empty(len(target)),
    )
    for entries in ranks.argsort(stable=True).split(ranks.bincount().tolist()):
        rows = index[entries]
        found[entries] = totals[rows]
        totals[rows] = found[entries] + values[entries]
        last[rows] = entries
    return found, last[index]


replay = torch.ops.addplug.replay.default


@_serial_fetch_add.register_fake
def _(target: Tensor, index: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape), index.new_empty(index.shape, dtype=torch.int64)
