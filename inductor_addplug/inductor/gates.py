"""Gates: conditions on the sizes of a call, which decide a launch where a guard would recompile."""

from collections.abc import Callable, Iterable
from typing import Any

import sympy
from torch.utils._sympy.functions import Max, Min

from .sizes import Expr, size_hint

Gate = Any  # a sympy boolean, made of inequalities
OPEN, SHUT = sympy.true, sympy.false


def in_order(pairs: Iterable[tuple[Expr | None, Expr | None]]) -> Gate:
    """It is open if the first of each pair is at least the second. None stands for no bound."""
    return sympy.And(*(sympy.Ge(*pair) for pair in pairs if None not in pair))


def is_open_now(gate: Gate) -> bool:
    """At the sizes of this compilation."""
    return bool(gate.xreplace({size: sympy.Integer(size_hint(size)) for size in gate.free_symbols}))


def if_open(gate: Gate, size: Expr) -> Expr:
    """The size of a buffer that is not needed where the gate is shut."""
    return size if gate is OPEN else Min(1, Max(0, _margin(gate.to_nnf(False)))) * size + 1


def _margin(gate: Gate) -> Expr:
    """A number that is positive just where the gate is open."""
    if isinstance(gate, sympy.And | sympy.Or):
        return (Min if isinstance(gate, sympy.And) else Max)(*map(_margin, gate.args))
    return gate.gts - gate.lts + int("=" in gate.rel_op)


def spelt(gate: Gate, show: Callable[[Expr], str]) -> str:
    """As an expression that is both Python and C++, given a printer of sizes for one of them."""
    gate = gate.to_nnf(False)
    if gate in (OPEN, SHUT):
        return str(int(bool(gate)))
    if isinstance(gate, sympy.And | sympy.Or):
        word = " and " if isinstance(gate, sympy.And) else " or "
        return f"({word.join(spelt(part, show) for part in gate.args)})"
    return f"(({show(gate.lhs)}) {gate.rel_op} ({show(gate.rhs)}))"
