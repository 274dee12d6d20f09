"""Atomics: entries add themselves to their rows, in the result or in wider accumulators."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from ...inductor.buffers import emit
from ...inductor.launch import Decision, Function, Launch, Pointer, Producer
from ...inductor.sizes import Expr, ceil_div, size_hint
from ..eviction import load_evictions
from ..operands import Operands
from ..plan import Atomics, PrivateReplicas
from ..tiling import atomic_tiles, has_few_rows, private_tile
from .accumulators import Accumulators


class _Update(NamedTuple):
    """One scatter's part in a launch."""

    operands: Operands
    plan: Atomics
    pointer: Pointer  # by replica, row and column
    message: Producer


def add_in_place(operands: Operands, plan: Atomics, table: ir.TensorBox) -> ir.TensorBox:
    _emit([_direct_update(operands, plan, table)])
    return table


def add_atomically(chains: Sequence[tuple[Sequence[Operands], Atomics]]) -> list[ir.TensorBox]:
    """One result for each chain of scatters into one target. Equal widths share a launch."""
    by_width: dict[Expr, list[_Update]] = defaultdict(list)
    targets: list[Any] = []
    for chain, plan in chains:
        target = chain[0].stored_base() if plan.direct else Accumulators(chain[0], plan.replicas)
        targets.append(target)
        for operands in chain:
            if plan.direct:
                update = _direct_update(operands, plan, target)
            else:
                update = _Update(operands, plan, target.pointer, target.message(operands))
            by_width[update.message.extents[1]].append(update)
    for updates in by_width.values():
        _emit(updates)
    return [one.result() if isinstance(one, Accumulators) else one for one in targets]


def add_privately(operands: Operands, plan: PrivateReplicas) -> ir.TensorBox:
    accumulators = Accumulators(operands, plan.replicas)
    width = accumulators.columns
    launch = Launch(
        "private_replicas",
        configs=lambda _: [private_tile(size_hint(width))],
        grid=lambda tile: ceil_div(plan.replicas, tile["ENTRIES"]),
        sizes={"entries": operands.entries, "width": width, "REPLICAS": plan.replicas},
        producers={"row_of": operands.row_producer(), "message": accumulators.message(operands)},
        updates={"accumulator": accumulators.pointer},
        aligned=[width],
        decisions=[Decision(operands.site.node, plan.reason)],
        load_eviction=load_evictions(operands, operands.message_producer()),
    )
    emit(launch, operands.device)
    return accumulators.result()


def _direct_update(operands: Operands, plan: Atomics, table: ir.TensorBox) -> _Update:
    offset = operands.offsets_in(table)
    pointer = Pointer(table, lambda replica, row, column: offset(row, column))
    return _Update(operands, plan, pointer, operands.message_producer())


def _emit(updates: Sequence[_Update]) -> None:
    operands, plan, _, message = updates[0]
    gpu, reduction, (entries, width) = operands.gpu, operands.reduction, message.extents
    (dtype,) = reduction.monoid.dtypes

    def combine_run(began: Any, total: Any, begins: Any, value: Any) -> tuple[Any, Any]:
        """Unlike that of `monoids.segmented`, its flag is a predicate and not a word."""
        (both,) = reduction.combine([total], [value])
        return ops.logical_or(began, begins), ops.where(begins, value, both)

    def merging(update: _Update) -> str | None:
        if has_few_rows(update.operands.problem, gpu):
            return "rows"
        return "runs" if update.plan.large else None

    # The fewest rows ask most of the tile.
    problem = min((update.operands.problem for update in updates), key=lambda one: one.rows)
    tiles = atomic_tiles(problem, gpu, size_hint(width), plan.large, plan.tune)
    launch = Launch(
        "atomic_rows",
        configs=lambda _: tiles,
        grid=lambda tile: ceil_div(entries, tile["ENTRIES"]) * ceil_div(width, tile["COLUMNS"]),
        sizes={"entries": entries, "width": width},
        options={
            "atomic": reduction.reducer.atomic,
            "has_vector_atomic": dtype == torch.float32 and gpu.has_vector_atomics,
            "replicas": [update.plan.replicas for update in updates],
            "merges": list(map(merging, updates)),
        },
        producers={
            "rows_of": [update.operands.row_producer() for update in updates],
            "messages": [update.message for update in updates],
        },
        functions=reduction.functions
        | {"combine_run": Function(combine_run, [torch.bool, dtype] * 2)},
        updates={f"accumulator{n}": update.pointer for n, update in enumerate(updates)},
        aligned=[width],
        decisions=[Decision(update.operands.site.node, update.plan.reason) for update in updates],
        # What siblings share must stay in the cache until the last of them has read it.
        load_eviction=load_evictions(operands, operands.message_producer())
        if len(updates) == 1
        else lambda name: None,
    )
    emit(launch, operands.device)
