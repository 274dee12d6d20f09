"""Moving the per-entry part of a message out of the sum, into arrays in sorted order.

In `x[src[e], c] * w[e]`, fetching `src` and `w` through the ordering is a chain of scattered
reads, paid again for each block of columns. Read once and stored in sorted order they stream,
and every layer that uses the same edges shares them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.utils import sympy_subs, upcast_compute_type
from torch._inductor.virtualized import OpsWrapper, V, ops

from ..inductor.buffers import pointwise, reader, stored
from ..inductor.launch import freeze_reads
from ..inductor.sizes import Expr, fits_int32
from .operands import Operands
from .ordering import Ordering

_ENTRY, _COLUMN = sympy.symbols("hoisted_entry hoisted_column", integer=True, nonnegative=True)
# These have side effects, branches or several results, which steps do not model.
_OPAQUE = ("masked", "check_bounds", "device_assert_async", "frexp", "bucketize")


@dataclass(frozen=True, eq=False)
class _Step:
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    inputs: tuple["_Step", ...]
    axes: frozenset[sympy.Symbol]  # of `_ENTRY` and `_COLUMN`, those that it varies with


class _OpaqueError(Exception):
    pass


class Hoister(DefaultHandler):
    """Traces the messages of one ordering. Equal computations become the same step."""

    def __init__(self, ordering: Ordering) -> None:
        self.ordering = ordering
        self.steps: dict[Hashable, _Step] = {}
        self.gathers: dict[sympy.Symbol, _Step] = {}
        self.arrays: dict[_Step, Callable[..., Any]] = {}

    def sorted_message(self, operands: Operands) -> Callable[[Expr, Expr], Any] | None:
        """The message by position and column, or None if it gathers no rows."""
        freeze_reads(operands.message, [operands.entries, operands.width])
        try:
            with V.set_ops_handler(self):
                root = OpsWrapper._unwrap(operands.message(_ENTRY, _COLUMN))
        except _OpaqueError:
            return None
        frontier = self._frontier(root)
        if not any(step.op == "indirect_indexing" for step in frontier):
            return None
        for step in frontier:
            if step not in self.arrays:
                self.arrays[step] = reader(self._store(step, operands))

        def message(position: Expr, column: Expr) -> Any:
            known = {step: self._fetch(step, position) for step in frontier}
            return self._replay(root, position, column, known)

        return message

    def _default(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in _OPAQUE:
            raise _OpaqueError
        version = _times_mutated(args[0]) if op == "load" else 0
        floats = repr([arg for arg in args if isinstance(arg, float)])  # -0.0 == 0.0
        key = op, args, tuple(kwargs.items()), version, floats
        if key not in self.steps:
            self.steps[key] = self._new_step(op, args, kwargs)
        step = self.steps[key]
        if op != "indirect_indexing":
            return step
        number = list(self.steps).index(key)
        symbol = sympy.Symbol(f"hoisted_gather{number}", integer=True, nonnegative=True)
        self.gathers[symbol] = step
        return symbol

    def _new_step(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Step:
        operands = [*args, *kwargs.values()]
        symbols = {s for arg in operands if isinstance(arg, sympy.Expr) for s in arg.free_symbols}
        inputs = [arg for arg in operands if isinstance(arg, _Step)]
        inputs += [step for symbol, step in self.gathers.items() if symbol in symbols]
        axes = frozenset(symbols & {_ENTRY, _COLUMN}).union(*(step.axes for step in inputs))
        if op == "indirect_indexing":
            dtype = torch.int64
        elif op in ("index_expr", "value_expr"):
            dtype = upcast_compute_type(args[1])
        else:
            dtype = getattr(DtypePropagationOpsHandler(), op)(*args, **kwargs)
        return _Step(op, args, kwargs, dtype, tuple(inputs), axes)

    def _frontier(self, root: _Step) -> list[_Step]:
        """The per-entry steps that per-column steps use."""
        seen, pending = {root: None}, [root]
        while pending:
            step = pending.pop()
            if _COLUMN in step.axes:
                pending += [source for source in step.inputs if source not in seen]
                seen |= dict.fromkeys(step.inputs)
        return [step for step in seen if step.axes == {_ENTRY}]

    def _store(self, step: _Step, operands: Operands) -> Any:
        is_gather = step.op == "indirect_indexing"
        dtype = torch.int32 if is_gather and fits_int32([step.args[1]]) else step.dtype

        def load(position: Expr) -> Any:
            value = self._replay(step, position, sympy.S.Zero, {})
            return ops.index_expr(value, dtype) if is_gather else value

        return stored(pointwise(load, [operands.entries], dtype, operands.device))

    def _fetch(self, step: _Step, position: Expr) -> Any:
        value = self.arrays[step](position)
        if step.op != "indirect_indexing":
            return value
        # It was wrapped and checked on its way into the array.
        return ops.indirect_indexing(value, step.args[1], check=False, wrap_neg=False)

    def _replay(self, root: _Step, position: Expr, column: Expr, known: dict[_Step, Any]) -> Any:
        places = {_COLUMN: column}

        def place(symbol: sympy.Symbol) -> Expr:
            if symbol == _ENTRY and _ENTRY not in places:
                places[_ENTRY] = self.ordering.entry(position)
            return (
                run(self.gathers[symbol]) if symbol in self.gathers else places.get(symbol, symbol)
            )

        def run(arg: Any) -> Any:
            if isinstance(arg, sympy.Expr):
                return sympy_subs(arg, {s: place(s) for s in sorted(arg.free_symbols, key=str)})
            if not isinstance(arg, _Step):
                return arg
            if arg not in known:
                kwargs = {name: run(operand) for name, operand in arg.kwargs.items()}
                known[arg] = getattr(ops, arg.op)(*map(run, arg.args), **kwargs)
            return known[arg]

        return run(root)


def _times_mutated(name: str) -> int:
    return sum(name in buffer.get_mutation_names() for buffer in V.graph.buffers)
