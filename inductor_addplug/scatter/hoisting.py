"""Moving the per-entry part of a message out of the sum, into arrays in sorted order.

In `x[src[e], c] * w[e]`, fetching `src` and `w` through the ordering is a chain of scattered
reads, paid again for each block of columns. Read once and stored in sorted order they stream,
and every layer that uses the same edges shares them. So it is with a factor for each entry and
head of columns, such as an attention weight.

What a message gathers by the scatter's own index, as in `y[dst[e], c]`, is the same for a whole
row. It is read by the row's number instead.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.utils import sympy_subs, upcast_compute_type
from torch._inductor.virtualized import OpsWrapper, V, ops

from ..graph.nodes import reached
from ..inductor.buffers import by_row, pointwise, reader, stored, stored_when
from ..inductor.gates import OPEN, Gate
from ..inductor.launch import Producer, freeze_reads
from ..inductor.sizes import Expr, fits_int32
from .operands import Destinations, Load

_AXES = sympy.symbols("hoisted_entry hoisted_head hoisted_column", integer=True, nonnegative=True)
_ENTRY, _HEAD, _COLUMN = _AXES
_WORD_TYPES = torch.int32, torch.float32, torch.bool
# These have side effects or several results, which steps do not model.
_OPAQUE = ("check_bounds", "device_assert_async", "frexp", "bucketize")

# It has the sort's own launch store some values of each entry. It returns their loaders by
# position, or none if it is too late for that.
Carry = Callable[[Sequence[tuple[Load, torch.dtype]]], list[Load]]


@dataclass(frozen=True, eq=False)
class _Step:
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    inputs: tuple["_Step", ...]
    axes: frozenset[sympy.Symbol]  # of `_AXES`, those that it varies with


class _OpaqueError(Exception):
    pass


class Hoister(DefaultHandler):
    """Traces the messages of one ordering. Equal computations become the same step."""

    def __init__(
        self,
        entry_at: Callable[[Expr], Expr] = lambda position: position,
        carry: Carry | None = None,
        when: Gate = OPEN,
    ) -> None:
        self.entry_at, self.carry, self.when = entry_at, carry, when
        self.steps: dict[Hashable, _Step] = {}
        self.gathers: dict[sympy.Symbol, _Step] = {}
        self.arrays: dict[tuple[_Step, Expr], Callable[..., Any]] = {}

    def hoist(
        self,
        load: Load,
        extents: Sequence[Expr],
        device: torch.device,
        destinations: Destinations | None = None,
        may_launch: bool = True,
        by_head: bool = True,
    ) -> Load | None:
        """Turns a list of values by entry, head and column in it, into one by position, row, head
        and column. It gives None if no gather is hoisted.

        Without `may_launch`, only what the sort carries or has carried is hoisted. Without
        `by_head`, only what is the same for all heads.
        """
        entries, heads, _ = extents
        freeze_reads(load, extents)
        try:
            roots = self._trace(load, *_AXES)
        except _OpaqueError:
            return None
        own = self._own_gathers(destinations) if destinations else []
        stays = {_COLUMN} if by_head or heads == 1 else {_COLUMN, _HEAD}
        frontier = _frontier(roots, stays)
        if not any(step.op == "indirect_indexing" for step in frontier):
            return None
        frontier = [step for step in frontier if _needs_entry(step, own)]
        self._carry([step for step in frontier if _HEAD not in step.axes or heads == 1])
        arrays = {}
        for step in frontier:
            count = heads if _HEAD in step.axes else 1
            if may_launch and (step, count) not in self.arrays:
                self.arrays[step, count] = self._store(step, [entries, count], device)
            if (step, count) in self.arrays:
                arrays[step] = self.arrays[step, count]
        if not arrays and not own:
            return None

        def message(position: Expr, row: Expr, head: Expr, column: Expr) -> list[Any]:
            known = dict.fromkeys(own, row) | {
                step: _revive(step, array(position, head if _HEAD in step.axes else 0))
                for step, array in arrays.items()
            }
            places = {_HEAD: head, _COLUMN: column}
            return [self._emit(root, position, places, known) for root in roots]

        return message

    def _trace(self, load: Load, *point: Expr) -> Any:
        with V.set_ops_handler(self):
            return OpsWrapper._unwrap(load(*point))

    def _own_gathers(self, destinations: Destinations) -> list[_Step]:
        """The gathers that find an entry's own row, and refuse no index that the scatter takes."""
        site = destinations.site
        if not site.is_flat or site.bag:
            return []
        freeze_reads(destinations.index, [destinations.entries])
        try:
            index = self._trace(destinations.index, _ENTRY)
        except _OpaqueError:
            return []

        def is_own(source: _Step, size: Expr, check: bool, wraps: bool) -> bool:
            is_alike = V.graph.sizevars.statically_known_equals(size, destinations.rows)
            return source is index and is_alike and (wraps or not site.wraps)

        return [step for step in self.gathers.values() if is_own(*step.args)]

    def _default(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in _OPAQUE:
            raise _OpaqueError
        if op == "masked":  # Its branch becomes a step, which is emitted only under the mask.
            mask, branch, other = args
            args = mask, OpsWrapper._unwrap(branch()), other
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
        axes = frozenset(symbols & set(_AXES)).union(*(step.axes for step in inputs))
        if op == "indirect_indexing":
            dtype = torch.int64
        elif op == "masked":
            dtype = args[1].dtype
        elif op in ("index_expr", "value_expr"):
            dtype = upcast_compute_type(args[1])
        else:
            dtype = getattr(DtypePropagationOpsHandler(), op)(*args, **kwargs)
        return _Step(op, args, kwargs, dtype, tuple(inputs), axes)

    def _carry(self, steps: list[_Step]) -> None:
        """Two words travel as one value, since each scattered store is a request of its own."""
        words = [step for step in steps if _stored_type(step) in _WORD_TYPES]
        pairs = list(zip(words[::2], words[1::2], strict=False))
        groups = [*pairs, *((step,) for step in steps if not any(step in p for p in pairs))]
        types = [[_stored_type(step) for step in group] for group in groups]

        def packed(group: Sequence[_Step], entry: Expr) -> Any:
            values = [self._value(s, None, {_ENTRY: entry, _HEAD: sympy.S.Zero}) for s in group]
            return _pack(values, list(map(_stored_type, group)))

        def unpacked(read: Load, dtypes: Any, number: int, position: Expr, _: Expr) -> Any:
            return _unpack(read(position), dtypes, number)

        loads = [
            (partial(packed, group), torch.int64 if dtypes[1:] else dtypes[0])
            for group, dtypes in zip(groups, types, strict=True)
        ]
        readers = self.carry(loads) if self.carry and loads else []
        for group, dtypes, read in zip(groups, types, readers, strict=False):
            for number, step in enumerate(group):
                self.arrays[step, 1] = partial(unpacked, read, dtypes, number)

    def _store(self, step: _Step, extents: list[Expr], device: torch.device) -> Any:
        def load(position: Expr, head: Expr) -> Any:
            return self._value(step, position, {_HEAD: head})

        if self.when is OPEN:
            return reader(stored(pointwise(load, extents, _stored_type(step), device)))
        values = Producer(load, extents, _stored_type(step))
        return by_row(stored_when(values, device, self.when), extents[1])

    def _value(self, step: _Step, position: Expr, places: dict[Any, Expr]) -> Any:
        value = self._emit(step, position, places, {})
        is_gather = step.op == "indirect_indexing"
        return ops.index_expr(value, _stored_type(step)) if is_gather else value

    def _emit(
        self, root: _Step, position: Expr, places: dict[Any, Expr], known: dict[_Step, Any]
    ) -> Any:
        def place(symbol: sympy.Symbol) -> Expr:
            if symbol == _ENTRY and _ENTRY not in places:
                places[_ENTRY] = self.entry_at(position)
            return (
                run(self.gathers[symbol]) if symbol in self.gathers else places.get(symbol, symbol)
            )

        def run(arg: Any) -> Any:
            if isinstance(arg, sympy.Expr):
                return sympy_subs(arg, {s: place(s) for s in sorted(arg.free_symbols, key=str)})
            if not isinstance(arg, _Step):
                return arg
            if arg not in known and arg.op == "masked":
                mask, branch, other = arg.args
                mask = run(mask)
                # A branch is traced on its own, and sees no outer value but the indices.
                indices = {step: at for step, at in known.items() if step.op == "indirect_indexing"}
                emit = partial(self._emit, branch, position, dict(places), indices)
                known[arg] = ops.masked(mask, emit, other)
            elif arg not in known:
                kwargs = {name: run(operand) for name, operand in arg.kwargs.items()}
                known[arg] = getattr(ops, arg.op)(*map(run, arg.args), **kwargs)
            return known[arg]

        return run(root)


def _frontier(roots: Sequence[_Step], stays: set[sympy.Symbol]) -> list[_Step]:
    """The per-entry steps that are used by those which vary along the axes that stay."""

    def operands(step: _Step) -> Sequence[_Step]:
        unmasked = step.inputs[:1] if step.op == "masked" else step.inputs
        return unmasked if step.axes & stays else ()

    seen = reached(roots, operands)
    return [step for step in seen if _ENTRY in step.axes and not step.axes & stays]


def _needs_entry(start: _Step, own: Sequence[_Step]) -> bool:
    """Whether the step depends on more of its entry than the row."""
    steps = reached([start], lambda step: () if step in own else step.inputs)
    operands = (arg for step in steps if step not in own for arg in step.args)
    return any(isinstance(arg, sympy.Expr) and arg.has(_ENTRY) for arg in operands)


def _stored_type(step: _Step) -> torch.dtype:
    is_narrow = step.op == "indirect_indexing" and fits_int32([step.args[1]])
    return torch.int32 if is_narrow else step.dtype


def _pack(values: Sequence[Any], dtypes: Sequence[torch.dtype]) -> Any:
    if len(values) == 1:
        return values[0]
    words = (
        ops.to_dtype_bitcast(ops.to_dtype(value, dtype), torch.int32, dtype)
        if dtype.is_floating_point
        else value
        for value, dtype in zip(values, dtypes, strict=True)
    )
    low, high = (ops.to_dtype(word, torch.int64) for word in words)
    low = ops.bitwise_and(low, ops.constant(2**32 - 1, torch.int64))
    return ops.bitwise_or(low, ops.bitwise_left_shift(high, ops.constant(32, torch.int64)))


def _unpack(value: Any, dtypes: Sequence[torch.dtype], number: int) -> Any:
    if len(dtypes) == 1:
        return value
    word = ops.bitwise_right_shift(value, ops.constant(32 * number, torch.int64))
    word, dtype = ops.to_dtype(word, torch.int32), dtypes[number]
    if dtype.is_floating_point:
        return ops.to_dtype_bitcast(word, dtype, torch.int32)
    return ops.to_dtype(word, dtype)


def _revive(step: _Step, value: Any) -> Any:
    """What the step gave, from what its array holds."""
    if step.op != "indirect_indexing":
        return value
    # It was wrapped and checked on its way into the array.
    return ops.indirect_indexing(value, step.args[1], check=False, wrap_neg=False)


def _times_mutated(name: str) -> int:
    return sum(name in buffer.get_mutation_names() for buffer in V.graph.buffers)
