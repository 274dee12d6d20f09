"""What a new guard can make true of symbolic sizes, and where none may be added."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import (
    StrictMinMaxConstraint,
    free_symbols,
    guard_or_false,
    statically_known_true,
)

from .shapes import size_hint


def is_below(size: Any, limit: int) -> bool:
    """Whether it is so at every call, if need be thanks to a new guard."""
    may_guard = (
        isinstance(size, torch.SymInt)
        and _checks_guards(size)
        and not free_symbols(size) & bounded_symbols()
    )
    return bool((guard_or_false if may_guard else statically_known_true)(size < limit))


def stays_equal(size: Any, other: Any) -> bool:
    """Whether they are equal at every call. Where they are so now, a guard may see to that."""
    are_equal = size == other
    may_guard = (
        isinstance(are_equal, torch.SymBool)
        and size_hint(size) == size_hint(other)
        and _checks_guards(are_equal)
        and not free_symbols(are_equal) & marked_symbols()
    )
    return bool((guard_or_false if may_guard else statically_known_true)(are_equal))


def _checks_guards(symbolic: torch.SymInt | torch.SymBool) -> bool:
    """Nothing would check a guard in an exported model, or one made after Dynamo has its own."""
    return V.aot_compilation is not True and not symbolic.node.shape_env.frozen


def bounded_symbols() -> set[sympy.Symbol]:
    """Sizes marked with `mark_dynamic(min=, max=)`. Dynamo rejects any guard that narrows one."""
    return _symbols_with(lambda constraint: isinstance(constraint, StrictMinMaxConstraint))


def marked_symbols() -> set[sympy.Symbol]:
    """Sizes marked with `mark_dynamic` in any way. Dynamo rejects any guard that fixes one."""
    return _symbols_with(lambda constraint: not constraint.warn_only)


def _symbols_with(is_wanted: Callable[[Any], bool]) -> set[sympy.Symbol]:
    context = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    symbols = set()
    for tracked in (shape_env and shape_env.tracked_fakes) or ():
        for axis, constraint in enumerate(
            getattr(tracked.symbolic_context, "constraint_sizes", ())
        ):
            if constraint is not None and is_wanted(constraint):
                symbols |= free_symbols(tracked.fake.size(axis))
    return symbols
