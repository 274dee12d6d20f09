"""What each scan combines: its values, how two states join, and the state that changes nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._inductor import ir, lowering
from torch._inductor.subgraph_lowering import InputDescriptor, lower_pointwise_subgraph
from torch._inductor.virtualized import OpsWrapper, ops
from torch.utils._pytree import tree_leaves

from .. import library
from ..graph.nodes import accumulator_type
from ..inductor.buffers import reader
from ..inductor.sizes import fits_int32
from ..sites.scan import COMBINES
from .problem import ScanSite

State = Sequence[Any]

_JOINS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
# A minimax fit of log1p(t) / t on [0, 1], with a relative error under 4e-8.
_LOG1P_SERIES = (
    *(1.0, -0.499996479, 0.333213206, -0.248571467, 0.191535869),
    *(-0.137536556, 0.079202788, -0.0300647103, 0.00536455243),
)


@dataclass(frozen=True)
class ScanInput:
    load: Callable[..., Any]  # at a point of the scanned tensor
    dtype: torch.dtype  # while running
    identity: float
    output: torch.dtype | None  # None: it only helps the others along


@dataclass(frozen=True)
class Monoid:
    values: Sequence[ScanInput]
    combine: Callable[[State, State], State]  # the earlier state, then the later
    commutes: bool


def monoid_of(site: ScanSite, op: Any, args: Sequence[Any]) -> Monoid:
    """`args` are the lowered arguments of the site's operator."""
    if op is associative_scan_op:
        return _custom(*args)
    if op is library.scan:
        x, _, combine, gate, starts = args[:5]
        monoid = _named(x, combine) if gate is None else _recurrence(x, gate)
        return monoid if starts is None else _restarting(monoid, starts)
    x, combine = lowering.to_dtype(args[0], site.outputs[0].dtype), COMBINES[op]
    return (
        _named(x, combine) if len(site.outputs) == 1 else _extreme_and_place(x, site.axis, combine)
    )


def side_by_side(monoids: Sequence[Monoid]) -> Monoid:
    def combine(earlier: State, later: State) -> State:
        joined: list[Any] = []
        for monoid in monoids:
            own = slice(len(joined), len(joined) + len(monoid.values))
            joined += monoid.combine(earlier[own], later[own])
        return joined

    values = [value for monoid in monoids for value in monoid.values]
    return Monoid(values, combine, all(monoid.commutes for monoid in monoids))


def _value(x: Any, identity: float) -> ScanInput:
    read, wide = reader(x), accumulator_type(x.get_dtype())
    return ScanInput(lambda *point: ops.to_dtype(read(*point), wide), wide, identity, x.get_dtype())


def _identity(combine: str, x: Any) -> float:
    return library.identity_of(combine, accumulator_type(x.get_dtype()))


def _named(x: Any, combine: str) -> Monoid:
    if x.get_dtype() == torch.bool and combine == "sum":  # a count could wrap to zero
        combine = "max"
    log_add_exp = functools.partial(_log_add_exp, accumulator_type(x.get_dtype()))
    join = log_add_exp if combine == "logsumexp" else getattr(ops, _JOINS[combine])
    return Monoid([_value(x, _identity(combine, x))], lambda a, b: [join(a[0], b[0])], True)


def _recurrence(x: Any, gate: Any) -> Monoid:
    def combine(earlier: State, later: State) -> State:
        dtype = accumulator_type(x.get_dtype())
        is_zero = ops.eq(earlier[0], ops.constant(0, dtype))
        overflowed = ops.eq(ops.abs(later[1]), ops.constant(math.inf, dtype))
        total = ops.add(ops.mul(earlier[0], later[1]), later[0])
        total = ops.where(ops.logical_and(is_zero, overflowed), later[0], total)
        return [total, ops.mul(earlier[1], later[1])]

    return Monoid([_value(x, 0), replace(_value(gate, 1), output=None)], combine, commutes=False)


def _restarting(monoid: Monoid, starts: Any) -> Monoid:
    def combine(earlier: State, later: State) -> State:
        restarts = ops.ne(later[-1], ops.constant(0, torch.int32))
        pairs = zip(later[:-1], monoid.combine(earlier[:-1], later[:-1]), strict=True)
        state = [ops.where(restarts, own, both) for own, both in pairs]
        return [*state, ops.bitwise_or(earlier[-1], later[-1])]

    return Monoid([*monoid.values, replace(_value(starts, 0), output=None)], combine, False)


def _log_add_exp(dtype: torch.dtype, a: Any, b: Any) -> Any:
    zero = ops.constant(0, dtype)
    gap = ops.where(ops.eq(a, b), zero, ops.sub(a, b))  # equal infinities would give NaN
    high, below = ops.where(ops.gt(gap, zero), a, b), ops.neg(ops.abs(gap))
    if dtype == torch.float64:
        return ops.add(high, ops.log1p(ops.exp(below)))
    # The library's exp and log1p would make the scan four times slower than memory.
    ratio = ops.exp2(ops.mul(below, ops.constant(math.log2(math.e), dtype)))
    series = ops.constant(_LOG1P_SERIES[-1], dtype)
    for coefficient in _LOG1P_SERIES[-2::-1]:
        series = ops.add(ops.mul(series, ratio), ops.constant(coefficient, dtype))
    return ops.add(high, ops.mul(series, ratio))


def _extreme_and_place(x: Any, axis: int, extreme: str) -> Monoid:
    """As in eager, the later of two equals wins, and a NaN beats all but a later NaN."""
    dtype = torch.int32 if fits_int32(x.get_size()[axis : axis + 1]) else torch.int64
    place = ScanInput(
        lambda *at: ops.index_expr(at[axis] if at else 0, dtype), dtype, -1, torch.int64
    )
    beats = ops.ge if extreme == "max" else ops.le

    def combine(earlier: State, later: State) -> State:
        wins = ops.logical_or(beats(later[0], earlier[0]), ops.ne(later[0], later[0]))
        wins = ops.logical_and(wins, ops.ge(later[1], ops.constant(0, dtype)))
        return [ops.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    return Monoid([_value(x, _identity(extreme, x)), place], combine, commutes=False)


def _custom(subgraph: Any, xs: Sequence[Any], closure: Sequence[Any]) -> Monoid:
    """A user's function has no known identity, so one more value marks the empty state.

    Triton's scans take no further arguments, so outside values travel in the state too.
    """
    device, count = xs[0].get_device(), len(xs)
    outside = [_along_scan(value, xs[0]) for value in closure]
    dtypes = [x.get_dtype() for x in (*xs, *xs, *outside)]
    join = lower_pointwise_subgraph(subgraph, [InputDescriptor(dtype, device) for dtype in dtypes])
    values = [*(_value(x, 0) for x in xs), *(replace(_value(x, 0), output=None) for x in outside)]
    present = ScanInput(lambda *_: ops.constant(1, torch.int32), torch.int32, 0, None)

    def combine(earlier: State, later: State) -> State:
        narrowed = map(ops.to_dtype, [*earlier[:count], *later[:-1]], dtypes)
        joined = [*tree_leaves(join(*map(OpsWrapper._unwrap, narrowed))), *later[count:-1]]
        zero = ops.constant(0, torch.int32)
        has_earlier, has_later = ops.ne(earlier[-1], zero), ops.ne(later[-1], zero)
        state = [
            ops.where(has_later, ops.where(has_earlier, ops.to_dtype(both, value.dtype), new), old)
            for value, both, old, new in zip(values, joined, earlier, later, strict=False)
        ]
        return [*state, ops.bitwise_or(earlier[-1], later[-1])]

    return Monoid([*values, present], combine, commutes=False)


def _along_scan(value: Any, like: Any) -> Any:
    """An outside tensor or number, broadcast to the scanned shape."""
    if isinstance(value, ir.IRNode):
        return lowering.expand(value, like.get_size())
    dtype = torch.int64 if sympy.sympify(value).is_integer else torch.float64
    return lowering.full(like.get_size(), value, dtype=dtype, device=like.get_device())
