"""A fused pointwise kernel, seen as its axes and the way that each operand runs along them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.symbol import SymT, free_symbol_is_type

from ..inductor.launch import Space
from ..inductor.rendering import body_in_space, memory_accesses
from ..inductor.sizes import size_hint


@dataclass(frozen=True)
class OperandLayout:
    strides: tuple[int, ...]
    itemsize: int
    gathered: bool = False


@dataclass(frozen=True)
class AddProblem:
    """All that a plan needs. Sizes are those of this compilation, and may change later."""

    extents: tuple[int, ...]  # the slowest axis first
    operands: tuple[OperandLayout, ...]
    fixed_rows: bool = True  # only the first extent can change
    is_fixed: bool = True


def finest_extents(nodes: Sequence[Any]) -> list[sympy.Expr]:
    """Fused nodes visit the same positions, but each has merged the axes that it could."""
    return list(max((node.get_ranges()[0] for node in nodes), key=len)) or [sympy.S.One]


def problem_of(nodes: Sequence[Any]) -> AddProblem:
    extents = finest_extents(nodes)
    space = Space(extents, lambda *point: list(zip(point, extents, strict=True)))
    made_here = {name for node in nodes for name in node.get_buffer_names()}
    operands = []
    for node in nodes:
        body = body_in_space(node, space)
        for name, index, is_load in memory_accesses(body):
            if not (is_load and name in made_here):
                strides = _strides(index, body.iter_vars, body.indirect_vars)
                gathered = free_symbol_is_type(index, SymT.INDIRECT)
                operands.append(OperandLayout(strides, V.graph.get_dtype(name).itemsize, gathered))
    fixed = [V.graph.sizevars.simplify(extent).is_number for extent in extents]
    return AddProblem(tuple(map(size_hint, extents)), tuple(operands), all(fixed[1:]), all(fixed))


def _strides(index: sympy.Expr, axes: Sequence[Any], gathered: Sequence[Any]) -> tuple[int, ...]:
    index = index.expand(identity=True)  # `cat` wraps its offsets, to keep them from folding
    origin = dict.fromkeys([*axes, *gathered], sympy.S.Zero)
    start = size_hint(sympy.sympify(index.xreplace(origin)))
    steps = (index.xreplace(origin | {axis: sympy.S.One}) for axis in axes)
    return tuple(abs(size_hint(sympy.sympify(step)) - start) for step in steps)
