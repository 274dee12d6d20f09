"""What scans and scatters combine, written once for eager PyTorch, the GPU and the NPU.

A monoid is a *state* of one or more values, an associative way to combine two states, and the
state that changes nothing. It computes through an `Arithmetic`, which each back end supplies.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .graph.nodes import accumulator_type

State = Sequence[Any]

# The combiners that have a name, and the pointwise operator behind each.
OPERATORS = {
    "sum": "add",
    "prod": "mul",
    "max": "maximum",
    "min": "minimum",
    "logsumexp": "logaddexp",
}


class Arithmetic(Protocol):
    """Any operand but the first may be a plain number. `dtype` is that of the operands."""

    def apply(self, op: str, dtype: torch.dtype, *operands: Any) -> Any:
        """The pointwise operator that `torch` has under this name."""

    def where(self, test: Any, dtype: torch.dtype, a: Any, b: Any) -> Any: ...


class EagerArithmetic:
    def apply(self, op: str, dtype: torch.dtype, *operands: Any) -> Any:
        return getattr(torch, op)(*operands)

    def where(self, test: Any, dtype: torch.dtype, a: Any, b: Any) -> Any:
        return torch.where(test, a, b)


Combine = Callable[[Any, State, State], State]  # It takes an arithmetic, then the earlier state.


class Monoid(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    identity: tuple[float, ...]
    combine: Combine
    commutes: bool = False


def identity_of(name: str, dtype: torch.dtype) -> Any:
    if name in ("sum", "prod"):
        return name == "prod" if dtype == torch.bool else int(name == "prod")
    if dtype.is_floating_point:
        return math.inf if name == "min" else -math.inf
    if dtype == torch.bool:
        return name == "min"
    return torch.iinfo(dtype).max if name == "min" else torch.iinfo(dtype).min


def named(name: str, dtype: torch.dtype) -> Monoid:
    """One of `OPERATORS`, for values of this type. It runs in at least 32 bits."""
    if dtype == torch.bool and name == "sum":  # A count of true values could wrap to zero.
        name = "max"
    wide = accumulator_type(dtype)

    def combine(do: Arithmetic, earlier: State, later: State) -> State:
        return [do.apply(OPERATORS[name], wide, earlier[0], later[0])]

    return Monoid((wide,), (identity_of(name, wide),), combine, commutes=True)


def linear_recurrence(dtype: torch.dtype) -> Monoid:
    """`h[t] = gate[t] * h[t-1] + x[t]`. The state is `h` and the product of the gates."""
    wide = accumulator_type(dtype)

    def combine(do: Arithmetic, earlier: State, later: State) -> State:
        (h, earlier_gate), (x, gate) = earlier, later
        # A state of zero stays zero: a product of gates may overflow where a loop would not, and
        # the identity must change nothing even if the first gate is NaN.
        is_finite = do.apply("lt", wide, do.apply("abs", wide, gate), math.inf)
        matters = do.apply("logical_or", torch.bool, do.apply("ne", wide, h, 0), is_finite)
        factor = do.where(matters, wide, gate, 0)
        total = do.apply("add", wide, do.apply("mul", wide, h, factor), x)
        return [total, do.apply("mul", wide, earlier_gate, gate)]

    return Monoid((wide, wide), (0, 1), combine)


def arg_extreme(name: str, dtype: torch.dtype, position_type: torch.dtype) -> Monoid:
    """A maximum or minimum and its position, which is -1 in the identity.

    As in eager, the later of two equal values wins, and a NaN beats all but a later NaN.
    """
    dtypes = wide, _ = accumulator_type(dtype), position_type

    def combine(do: Arithmetic, earlier: State, later: State) -> State:
        wins = do.apply("ge" if name == "max" else "le", wide, later[0], earlier[0])
        if wide.is_floating_point:
            wins = do.apply(
                "logical_or", torch.bool, wins, do.apply("ne", wide, later[0], later[0])
            )
        wins = do.apply("logical_and", torch.bool, wins, do.apply("ge", position_type, later[1], 0))
        return select(do, wins, dtypes, later, earlier)

    return Monoid(dtypes, (identity_of(name, wide), -1), combine)


def online_softmax(dtype: torch.dtype, sums: int, sharpness: float) -> Monoid:
    """A maximum, and sums whose terms are weighted by `exp(sharpness * (score - maximum))`."""
    wide = accumulator_type(dtype)

    def combine(do: Arithmetic, earlier: State, later: State) -> State:
        def apply(op: str, *operands: Any) -> Any:
            return do.apply(op, wide, *operands)

        a, b = earlier[0], later[0]
        gap = do.where(apply("eq", a, b), wide, 0, apply("sub", a, b))  # Infinities may be equal.
        # Only the side with the lower maximum shrinks, so one exponential serves both.
        shrink = apply("exp2", apply("mul", apply("abs", gap), -sharpness * math.log2(math.e)))
        rises = apply("lt", gap, 0)
        left, right = do.where(rises, wide, shrink, 1), do.where(rises, wide, 1, shrink)
        pairs = zip(earlier[1:], later[1:], strict=True)
        totals = (apply("add", apply("mul", x, left), apply("mul", y, right)) for x, y in pairs)
        return [apply("maximum", a, b), *totals]

    return Monoid((wide,) * (1 + sums), (-math.inf, *[0] * sums), combine, commutes=True)


def segmented(monoid: Monoid) -> Monoid:
    """The monoid with one more value, a flag that makes it begin anew."""

    def combine(do: Arithmetic, earlier: State, later: State) -> State:
        restarts = do.apply("ne", torch.int32, later[-1], 0)
        both = monoid.combine(do, earlier[:-1], later[:-1])
        state = select(do, restarts, monoid.dtypes, later[:-1], both)
        return [*state, do.apply("maximum", torch.int32, earlier[-1], later[-1])]

    return Monoid((*monoid.dtypes, torch.int32), (*monoid.identity, 0), combine)


def side_by_side(monoids: Sequence[Monoid]) -> Monoid:
    """The product of the monoids, in which each combines its own part of the state."""

    def combine(do: Arithmetic, earlier: State, later: State) -> State:
        state: list[Any] = []
        for monoid in monoids:
            own = slice(len(state), len(state) + len(monoid.dtypes))
            state += monoid.combine(do, earlier[own], later[own])
        return state

    return Monoid(
        tuple(dtype for monoid in monoids for dtype in monoid.dtypes),
        tuple(value for monoid in monoids for value in monoid.identity),
        combine,
        all(monoid.commutes for monoid in monoids),
    )


def select(do: Arithmetic, test: Any, dtypes: Sequence[torch.dtype], a: State, b: State) -> State:
    return [do.where(test, *parts) for parts in zip(dtypes, a, b, strict=True)]


def of_scan(name: str, dtype: torch.dtype, has_gate: bool, has_starts: bool) -> Monoid:
    """The monoid of `addplug::scan`. Its state follows `x`, the gate and the starts, in order."""
    monoid = linear_recurrence(dtype) if has_gate else named(name, dtype)
    return segmented(monoid) if has_starts else monoid
