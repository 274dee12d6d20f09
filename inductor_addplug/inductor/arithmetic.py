"""Monoids and formulas in Inductor's pointwise language, and as helper functions of a template."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.virtualized import ops

from ..monoids import Monoid
from ..sites.formulas import Formula, Leaf
from .launch import Function

# A minimax fit of log1p(t) / t on [0, 1], with a relative error under 4e-8.
_LOG1P_SERIES = (
    *(1.0, -0.499996479, 0.333213206, -0.248571467, 0.191535869),
    *(-0.137536556, 0.079202788, -0.0300647103, 0.00536455243),
)


class _InductorArithmetic:
    def apply(self, op: str, dtype: torch.dtype, *operands: Any) -> Any:
        values = [_as_value(operand, dtype) for operand in operands]
        return _log_add_exp(dtype, *values) if op == "logaddexp" else getattr(ops, op)(*values)

    def where(self, test: Any, dtype: torch.dtype, a: Any, b: Any) -> Any:
        return ops.where(test, _as_value(a, dtype), _as_value(b, dtype))


INDUCTOR = _InductorArithmetic()


class Evaluator:
    """Formulas in Inductor's pointwise language."""

    def __init__(self, load: Callable[[Leaf], Any], dtype: torch.dtype) -> None:
        self.load, self.dtype = load, dtype

    def __call__(self, formula: Formula) -> Any:
        if isinstance(formula, Leaf):
            return ops.to_dtype(self.load(formula), self.dtype)
        if isinstance(formula, int | float):
            return ops.constant(formula, self.dtype)
        operands = list(map(self, formula.operands))
        if formula.op == "sum":
            return ops.reduction(self.dtype, self.dtype, "sum", *operands)
        if formula.op == "where":
            operands[0] = ops.to_dtype(operands[0], torch.bool)
        return ops.to_dtype(getattr(ops, formula.op)(*operands), self.dtype)


def monoid_functions(monoid: Monoid) -> dict[str, Function]:
    """What `templates/_states.jinja` calls."""
    count = len(monoid.dtypes)

    def identity() -> tuple[Any, ...]:
        return tuple(map(ops.constant, monoid.identity, monoid.dtypes))

    def combine(*states: Any) -> tuple[Any, ...]:
        return tuple(monoid.combine(INDUCTOR, states[:count], states[count:]))

    return {"identity": Function(identity, []), "combine": Function(combine, monoid.dtypes * 2)}


def _as_value(operand: Any, dtype: torch.dtype) -> Any:
    return ops.constant(operand, dtype) if isinstance(operand, int | float) else operand


def _log_add_exp(dtype: torch.dtype, a: Any, b: Any) -> Any:
    zero = ops.constant(0, dtype)
    gap = ops.where(ops.eq(a, b), zero, ops.sub(a, b))  # Equal infinities would give NaN.
    high, below = ops.where(ops.gt(gap, zero), a, b), ops.neg(ops.abs(gap))
    if dtype == torch.float64:
        return ops.add(high, ops.log1p(ops.exp(below)))
    # The library's exp and log1p would make the scan four times slower than memory.
    ratio = ops.exp2(ops.mul(below, ops.constant(math.log2(math.e), dtype)))
    series = ops.constant(_LOG1P_SERIES[-1], dtype)
    for coefficient in _LOG1P_SERIES[-2::-1]:
        series = ops.add(ops.mul(series, ratio), ops.constant(coefficient, dtype))
    return ops.add(high, ops.mul(series, ratio))
