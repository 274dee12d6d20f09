"""Every combiner as an addition or an integer maximum, so that kernels need only those two.

Extremes run on integer keys that order as their values do. That makes them exact in any order,
gives them a hardware atomic, and lets a NaN win.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.utils import upcast_compute_type
from torch._inductor.virtualized import ops

from ..graph.nodes import accumulator_type
from ..inductor.launch import Function
from .problem import ScatterProblem

_KEY_TYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


@dataclass(frozen=True)
class Reduction:
    problem: ScatterProblem

    @property
    def is_extreme(self) -> bool:
        return self.problem.combiner in ("amax", "amin") or self.problem.dtype == torch.bool

    @property
    def value_type(self) -> torch.dtype:
        return accumulator_type(self.problem.dtype)

    @property
    def dtype(self) -> torch.dtype:
        """Of the running total."""
        keys = _KEY_TYPES if self.is_extreme else {}
        return keys.get(self.value_type, self.value_type)

    @property
    def identity(self) -> int:
        return torch.iinfo(self.dtype).min if self.is_extreme else 0

    @property
    def needs_count(self) -> bool:
        # No float has the identity as its key, so there the total shows whether a row was hit.
        if self.dtype != self.value_type:
            return False
        return self.problem.combiner == "mean" or not self.problem.include_self

    @property
    def functions(self) -> dict[str, Function]:
        base_type = upcast_compute_type(self.problem.dtype)
        return {
            "identity": Function(lambda: ops.constant(self.identity, self.dtype), []),
            "merge": Function(self.merge, [self.dtype] * 2),
            "finish": Function(self.finish, [self.dtype, torch.int64, base_type]),
        }

    def merge(self, left: Any, right: Any) -> Any:
        if self.is_extreme:
            return ops.where(ops.gt(left, right), left, right)
        return ops.add(left, right)

    def lift(self, value: Any) -> Any:
        """One value as a running total."""
        value = ops.to_dtype(value, self.value_type)
        if not self.is_extreme:
            return value
        key = value
        if self.dtype != self.value_type:
            key = self._flip_negatives(ops.to_dtype_bitcast(value, self.dtype, self.value_type))
        if self.problem.combiner == "amin":
            key = ops.bitwise_not(key)
        if self.dtype != self.value_type:
            key = ops.where(ops.ne(value, value), self._constant(torch.iinfo(self.dtype).max), key)
        return key

    def finish(self, total: Any, count: Any, base: Any) -> Any:
        """A row's result. `count` is positive if any entry came; for a mean it is their number."""
        problem = self.problem
        if problem.include_self:
            result = self._lower(self.merge(self.lift(base), total))
        else:
            was_hit = (
                ops.gt(ops.to_dtype(count, torch.int64), ops.constant(0, torch.int64))
                if self.needs_count
                else ops.ne(total, self._constant(self.identity))
            )
            result = ops.where(was_hit, self._lower(total), ops.to_dtype(base, self.value_type))
        if problem.combiner == "mean":
            result = self._average(result, count)
        return ops.to_dtype(result, problem.dtype)

    def _average(self, total: Any, count: Any) -> Any:
        one, zero = self._constant(1), self._constant(0)
        count = ops.to_dtype(count, self.dtype)
        if self.problem.include_self:
            count = ops.add(count, one)
        if self.dtype.is_floating_point:
            return ops.truediv(total, ops.where(ops.eq(count, zero), one, count))
        # Eager keeps both in the tensor's own type, where they may wrap.
        total, count = (
            ops.to_dtype(ops.to_dtype(value, self.problem.dtype), self.dtype)
            for value in (total, count)
        )
        return ops.floordiv(total, ops.where(ops.eq(count, zero), one, count))

    def _lower(self, total: Any) -> Any:
        if self.problem.combiner == "amin":
            total = ops.bitwise_not(total)
        if self.dtype == self.value_type:
            return total
        return ops.to_dtype_bitcast(self._flip_negatives(total), self.value_type, self.dtype)

    def _flip_negatives(self, bits: Any) -> Any:
        """Between sign-magnitude and two's complement order; its own inverse."""
        flipped = ops.bitwise_xor(bits, self._constant(torch.iinfo(self.dtype).max))
        return ops.where(ops.lt(bits, self._constant(0)), flipped, bits)

    def _constant(self, value: int) -> Any:
        return ops.constant(value, self.dtype)
