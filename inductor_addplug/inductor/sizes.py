"""Symbolic sizes: estimates, guards, and moves between flat and per-axis coordinates."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import (
    StrictMinMaxConstraint,
    free_symbols,
    free_unbacked_symbols,
    guard_or_false,
    statically_known_true,
)
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

Expr = Any  # an int or a sympy expression
Digits = list[tuple[Expr, Expr]]  # (coordinate, extent) pairs, the slowest first

UNKNOWN_SIZE = 2**18  # what plans assume of a size that depends on data
_INT32_REACH = 2**31 - 2**24  # leaves room for the last tile's overhang


def estimate(size: Any) -> int:
    """The value at this compilation. It may steer speed, never correctness."""
    if isinstance(size, torch.SymInt):
        if size.node.hint is not None:
            return int(size.node.hint)
        return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, UNKNOWN_SIZE))
    if isinstance(size, int):
        return size
    return int(V.graph.sizevars.optimization_hint(size, fallback=UNKNOWN_SIZE))


def estimate_product(sizes: Iterable[Any]) -> int:
    return math.prod(map(estimate, sizes))


def is_empty(sizes: Iterable[Any]) -> bool:
    return any(statically_known_true(size == 0) for size in sizes)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's axes, from the largest stride to the smallest."""

    def pace(axis: int) -> tuple[int, bool]:
        return -estimate(tensor.stride(axis)), statically_known_true(tensor.size(axis) == 1)

    return tuple(sorted(range(tensor.ndim), key=pace))


def holds(condition: sympy.Basic) -> bool:
    """Whether the condition is true at every call, if need be thanks to a new guard."""
    sizevars = V.graph.sizevars
    if sizevars.statically_known_true(condition):
        return True
    # Nothing would check a guard in an exported model, or one made after Dynamo has its own.
    if V.graph.aot_mode or sizevars.shape_env.frozen or free_unbacked_symbols(condition):
        return False
    if sizevars.simplify(condition).free_symbols & bounded_symbols():
        return False
    return bool(sizevars.guard_or_false(condition))


def is_below(size: Any, limit: int) -> bool:
    """Like `holds`, for a size of a fake tensor."""
    may_guard = not free_symbols(size) & bounded_symbols()
    return bool((guard_or_false if may_guard else statically_known_true)(size < limit))


def bounded_symbols() -> set[sympy.Symbol]:
    """Sizes marked with `mark_dynamic(min=, max=)`. Dynamo rejects any guard that narrows one."""
    context = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    symbols = set()
    for tracked in (shape_env and shape_env.tracked_fakes) or ():
        for axis, constraint in enumerate(
            getattr(tracked.symbolic_context, "constraint_sizes", ())
        ):
            if isinstance(constraint, StrictMinMaxConstraint):
                symbols |= free_symbols(tracked.fake.size(axis))
    return symbols


def fits_int32(sizes: Iterable[Expr]) -> bool:
    return all(holds(sympy.Le(size, _INT32_REACH)) for size in dict.fromkeys(sizes))


def product(sizes: Iterable[Expr]) -> sympy.Expr:
    return sympy.Mul(*sizes)


def ceil_div(size: Expr, step: Expr) -> sympy.Expr:
    return FloorDiv(sympy.sympify(size + step - 1), sympy.sympify(step))


def fold(coordinates: Sequence[Expr], extents: Sequence[Expr]) -> sympy.Expr:
    flat = sympy.S.Zero
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + coordinate
    return sympy.expand(flat)


def unfold(flat: Expr, extents: Sequence[Expr]) -> list[sympy.Expr]:
    coordinates = []
    for axis, extent in enumerate(extents):
        step = product(extents[axis + 1 :])
        if extent == 1:
            coordinates.append(sympy.S.Zero)
        elif product(extents[:axis]) == 1:
            coordinates.append(FloorDiv(flat, step))
        else:
            coordinates.append(ModularIndexing(flat, step, extent))
    return coordinates


def regroup(digits: Digits, extents: Sequence[Expr]) -> list[sympy.Expr]:
    """The same position in a space of other extents, dividing only where the axes differ."""
    for ours in range(1, len(digits)):
        leading = product(extent for _, extent in digits[:ours])
        for theirs in range(1, len(extents)):
            if V.graph.sizevars.statically_known_equals(leading, product(extents[:theirs])):
                head = regroup(digits[:ours], extents[:theirs])
                return head + regroup(digits[ours:], extents[theirs:])
    return unfold(fold([at for at, _ in digits], [extent for _, extent in digits]), extents)
