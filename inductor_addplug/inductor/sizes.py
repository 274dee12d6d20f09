"""Symbolic sizes: estimates, guards, and moves between flat and per-axis coordinates."""

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from ..graph.guards import bounded_symbols, is_below
from ..graph.shapes import UNKNOWN_SIZE

Expr = Any  # an int or a sympy expression
MixedRadixIndex = list[tuple[Expr, Expr]]  # (coordinate, extent) pairs, the slowest first

_INT32_REACH = 2**31 - 2**24  # leaves room for the last tile's overhang


def size_hint(size: Expr) -> int:
    """The value at this compilation. It may steer speed, never correctness."""
    return int(V.graph.sizevars.optimization_hint(sympy.sympify(size), fallback=UNKNOWN_SIZE))


def guard_or_false(condition: sympy.Basic) -> bool:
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


def assert_equal(size: Any, wanted: Any, message: str) -> None:
    """Makes the wrapper compare two sizes of fake tensors at every call."""
    check = ir.AssertScalar(sympy.Eq(*ir.convert_shape_to_inductor([size, wanted])), message)
    V.graph.register_buffer(check, set_name=True)
    V.graph.register_operation(check)


def fits_int32(sizes: Iterable[Expr]) -> bool:
    return all(guard_or_false(sympy.Le(size, _INT32_REACH)) for size in dict.fromkeys(sizes))


def index_type(sizes: Iterable[Any]) -> torch.dtype:
    """The type that holds these sizes of fake tensors. It serves passes, which have no IR yet."""
    return torch.int32 if all(is_below(size, _INT32_REACH) for size in sizes) else torch.int64


def product(sizes: Iterable[Expr]) -> sympy.Expr:
    return sympy.Mul(*sizes)


def ceil_div(size: Expr, step: Expr) -> sympy.Expr:
    return FloorDiv(sympy.sympify(size + step - 1), sympy.sympify(step))


def ravel(coordinates: Sequence[Expr], extents: Sequence[Expr]) -> sympy.Expr:
    flat = sympy.S.Zero
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + coordinate
    return sympy.expand(flat)


def unravel(flat: Expr, extents: Sequence[Expr]) -> list[sympy.Expr]:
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


def regroup(index: MixedRadixIndex, extents: Sequence[Expr]) -> list[sympy.Expr]:
    """The same position in a space of other extents, dividing only where the axes differ."""
    for ours in range(1, len(index)):
        leading = product(extent for _, extent in index[:ours])
        for theirs in range(1, len(extents)):
            if V.graph.sizevars.statically_known_equals(leading, product(extents[:theirs])):
                head = regroup(index[:ours], extents[:theirs])
                return head + regroup(index[ours:], extents[theirs:])
    return unravel(ravel([at for at, _ in index], [extent for _, extent in index]), extents)
