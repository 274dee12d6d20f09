"""A scatter's combiner as a monoid, with the way from a value to a state and back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor.utils import upcast_compute_type
from torch._inductor.virtualized import ops

from .. import monoids
from ..graph.nodes import accumulator_type
from ..inductor.arithmetic import INDUCTOR, monoid_functions
from ..inductor.launch import Function
from ..monoids import Monoid, State
from .problem import ScatterProblem

_KEY_TYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


class Reducer(NamedTuple):
    """Its monoid must commute, since entries arrive in any order. Values are at least 32 bits."""

    monoid: Monoid
    to_state: Callable[[Any], State] = lambda value: [value]
    to_value: Callable[[State], Any] = lambda state: state[0]
    atomic: str | None = None  # the Triton function that combines a state into memory
    shows_emptiness: bool = False  # Only an empty row ends with the identity as its first value.


def _sum(dtype: torch.dtype) -> Reducer:
    atomic = "tl.atomic_max" if dtype == torch.bool else "tl.atomic_add"
    return Reducer(monoids.named("sum", dtype), atomic=atomic)


def _extreme(dtype: torch.dtype, is_minimum: bool) -> Reducer:
    """A maximum of integer keys that order as their values do, or the other way round.

    That makes it exact in any order, gives it a hardware atomic, and lets a NaN win.
    """
    wide = accumulator_type(dtype)
    key_type, is_float = _KEY_TYPES.get(wide, wide), wide.is_floating_point

    def highest() -> Any:
        return ops.constant(torch.iinfo(key_type).max, key_type)

    def flip_negatives(bits: Any) -> Any:
        """Between the order of sign and magnitude and that of two's complement, either way."""
        flipped = ops.bitwise_xor(bits, highest())
        return ops.where(ops.lt(bits, ops.constant(0, key_type)), flipped, bits)

    def to_state(value: Any) -> State:
        key = flip_negatives(ops.to_dtype_bitcast(value, key_type, wide)) if is_float else value
        key = ops.bitwise_not(key) if is_minimum else key
        return [ops.where(ops.ne(value, value), highest(), key) if is_float else key]

    def to_value(state: State) -> Any:
        key = ops.bitwise_not(state[0]) if is_minimum else state[0]
        return ops.to_dtype_bitcast(flip_negatives(key), wide, key_type) if is_float else key

    monoid = monoids.named("max", key_type)
    return Reducer(monoid, to_state, to_value, "tl.atomic_max", shows_emptiness=is_float)


REDUCERS: dict[str, Callable[[torch.dtype], Reducer]] = {
    "sum": _sum,
    "mean": _sum,
    "amax": functools.partial(_extreme, is_minimum=False),
    "amin": functools.partial(_extreme, is_minimum=True),
}


class Reduction:
    """A problem's reducer, and what `include_self` and a mean add to it."""

    def __init__(self, problem: ScatterProblem) -> None:
        self.problem, self.value_type = problem, accumulator_type(problem.dtype)
        self.reducer = REDUCERS[problem.combiner](problem.dtype)
        self.monoid = self.reducer.monoid
        assert self.monoid.commutes

    @property
    def needs_count(self) -> bool:
        must_find_empty_rows = not (self.problem.include_self or self.reducer.shows_emptiness)
        return must_find_empty_rows or self.problem.combiner == "mean"

    @property
    def functions(self) -> dict[str, Function]:
        def finish(*operands: Any) -> Any:
            return self.finish(operands[:-2], *operands[-2:])

        dtypes = [*self.monoid.dtypes, torch.int64, upcast_compute_type(self.problem.dtype)]
        return monoid_functions(self.monoid) | {"finish": Function(finish, dtypes)}

    def combine(self, left: State, right: State) -> State:
        return self.monoid.combine(INDUCTOR, left, right)

    def atomic(self, direct: bool) -> tuple[Monoid, str | None]:
        """How atomics combine: states in accumulators, or else values in the result itself."""
        if not direct or self.problem.combiner == "sum":
            return self.monoid, self.reducer.atomic
        name = self.problem.combiner.removeprefix("a")
        return monoids.named(name, self.value_type), f"tl.atomic_{name}"

    def for_atomic(self, value: Any) -> Any:
        """Atomics order floats by their bits, so a NaN gets the sign with which it wins."""
        if self.problem.combiner == "sum" or self.value_type not in _KEY_TYPES:
            return value
        key_type = _KEY_TYPES[self.value_type]
        bits = torch.iinfo(key_type).max if self.problem.combiner == "amax" else -1
        winner = ops.to_dtype_bitcast(ops.constant(bits, key_type), self.value_type, key_type)
        return ops.where(ops.ne(value, value), winner, value)

    def lift(self, value: Any) -> State:
        return self.reducer.to_state(ops.to_dtype(value, self.value_type))

    def finish(self, total: State, count: Any, base: Any) -> Any:
        """A row's result. `count` is positive if any entry came. For a mean it is their number."""
        if self.problem.include_self:
            result = self.reducer.to_value(self.combine(self.lift(base), total))
        else:
            if self.needs_count:
                was_hit = ops.gt(ops.to_dtype(count, torch.int64), ops.constant(0, torch.int64))
            else:
                was_hit = INDUCTOR.apply(
                    "ne", self.monoid.dtypes[0], total[0], self.monoid.identity[0]
                )
            kept = ops.to_dtype(base, self.value_type)
            result = ops.where(was_hit, self.reducer.to_value(total), kept)
        if self.problem.combiner == "mean":
            result = self._average(result, count)
        return ops.to_dtype(result, self.problem.dtype)

    def _average(self, total: Any, count: Any) -> Any:
        dtype = self.value_type
        one, zero, count = (
            ops.constant(1, dtype),
            ops.constant(0, dtype),
            ops.to_dtype(count, dtype),
        )
        if self.problem.include_self:
            count = ops.add(count, one)
        if dtype.is_floating_point:
            return ops.truediv(total, ops.where(ops.eq(count, zero), one, count))
        # Eager keeps both in the tensor's own type, where they may wrap.
        total, count = (
            ops.to_dtype(ops.to_dtype(value, self.problem.dtype), dtype) for value in (total, count)
        )
        return ops.floordiv(total, ops.where(ops.eq(count, zero), one, count))
