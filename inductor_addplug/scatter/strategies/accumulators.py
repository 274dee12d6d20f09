"""Accumulators, which take atomics that cannot go to the result itself, and their replicas."""

import functools
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, Max, Min

from ...hardware.targets import WARP
from ...inductor.buffers import by_row, emit, filled, stored
from ...inductor.gates import OPEN, Gate, if_open
from ...inductor.launch import Launch, Pointer, Producer, dense_layout
from ...inductor.sizes import Expr, ceil_div
from ...monoids import State
from ..atomic_plans import ATOMIC_VECTOR, pads_rows
from ..operands import Finish, Load, Operands
from ..plan_types import Atomics, PrivateReplicas

_INLINE_REPLICAS = 8  # The finishing kernel reads at most so many for one element.
_REPLICA_FAN_IN = 64


class Accumulators:
    """They lie as `[replica, row, column]`. One more column counts the entries if need be."""

    def __init__(
        self, operands: Operands, plan: Atomics | PrivateReplicas, when: Gate = OPEN
    ) -> None:
        self.when, replicas = when, sympy.Integer(plan.replicas)
        self.operands, reduction = operands, operands.reduction
        rows, columns = operands.rows, operands.width + int(reduction.needs_count)
        is_padded = reduction.needs_count or pads_rows(operands.problem, operands.gpu)
        if is_padded and operands.gpu.has_vector_atomics and columns.is_number and columns > 2:
            columns = ATOMIC_VECTOR * ceil_div(columns, ATOMIC_VECTOR)
        self.columns, self.cells = columns, rows * columns
        if isinstance(plan, Atomics) and not self.cells.is_number:
            replicas = _replicas_of_call(operands, self.cells, plan.replicas)
        self.most_replicas, self.replicas = plan.replicas, replicas
        # An atomic combines a single value.
        (self.dtype,), (identity,) = reduction.monoid.dtypes, reduction.monoid.identity
        tensor = filled(identity, replicas * self.cells, self.dtype, operands.device, when)
        self.pointer = Pointer(
            tensor, lambda replica, row, column: (replica * rows + row) * columns + column
        )

    def message(self, operands: Operands) -> Producer:
        (lifted,), width = operands.lifted(operands.message), operands.width

        def padded(entry: Expr, column: Expr) -> Any:
            place, end = (ops.index_expr(number, torch.int32) for number in (column, width))
            return ops.masked(ops.lt(place, end), lambda: lifted(entry, column), 1)

        load = lifted if self.columns == width else padded
        return Producer(load, [operands.entries, self.columns], self.dtype)

    def result(self) -> ir.TensorBox:
        return stored(self.operands.lazy_output(self.finished()), self.operands.layout())

    def finished(self) -> Finish:
        operands, reduction = self.operands, self.operands.reduction
        read, replicas = by_row(self.pointer.tensor, self.cells), self.replicas
        if not replicas.is_number and self.most_replicas <= _INLINE_REPLICAS:
            read, replicas = self._where_present(read), self.most_replicas
        elif not replicas.is_number:
            read, replicas = self._partial_sums(read, 1, replicas), 1
        while replicas > _INLINE_REPLICAS:
            fan_in = min(replicas, _REPLICA_FAN_IN)
            replicas //= fan_in
            read = self._partial_sums(read, replicas, fan_in)

        def total(row: Expr, column: Expr) -> State:
            cell = row * self.columns + column
            states: list[State] = [[read(replica, cell)] for replica in range(replicas)]
            return functools.reduce(reduction.combine, states)

        def finished(row: Expr, column: Expr, base: Any) -> Any:
            count = total(row, operands.width)[0] if reduction.needs_count else None
            return reduction.finish(total(row, column), count, base)

        return finished

    def _where_present(self, read: Load) -> Load:
        (identity,) = self.operands.reduction.monoid.identity

        def load(replica: int, cell: Expr) -> Any:
            number, count = (ops.index_expr(at, torch.int32) for at in (replica, self.replicas))
            value = read(Min(replica, self.replicas - 1), cell)
            return ops.where(ops.lt(number, count), value, ops.constant(identity, self.dtype))

        return load

    def _partial_sums(self, read: Load, count: int, fan_in: Expr) -> Load:
        device, cells = self.operands.device, self.cells
        launch = Launch(
            "partial_sums",
            configs=lambda _: [{"COLUMNS": 4 * WARP, "num_warps": 4}],
            grid=lambda tile: count * ceil_div(cells, tile["COLUMNS"]),
            sizes={"cells": cells, "FAN_IN": fan_in, "PARTIALS": count},
            producers={"replica_of": Producer(read, [count * fan_in, cells], self.dtype)},
            functions=self.operands.reduction.functions,
            arrays={
                "totals": dense_layout(device, self.dtype, [if_open(self.when, count * cells)])
            },
            when=self.when,
        )
        return by_row(emit(launch, device)[0], cells)


def _replicas_of_call(operands: Operands, cells: Expr, most: int) -> Expr:
    """As many as its sizes repay, which may be far from those that were planned for."""
    costs = operands.gpu.costs
    useful = FloorDiv(operands.entries, costs.entries_per_replica_row * Max(operands.rows, 1)) + 1
    affordable = FloorDiv(costs.cheap_replica_cells, Max(cells, 1)) + costs.replicas_of_growing_rows
    if most <= costs.replicas_of_growing_rows:
        return Min(most, useful) if most > 1 else sympy.S.One
    return Min(most, useful, affordable)
