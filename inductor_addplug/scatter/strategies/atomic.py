"""Atomics: entries add themselves to their rows, in the result or in wider accumulators."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from ...hardware.tiles import size_ranges
from ...inductor.arithmetic import INDUCTOR, monoid_functions
from ...inductor.buffers import emit
from ...inductor.gates import OPEN, Gate, in_order
from ...inductor.launch import Decision, Function, Launch, Pointer, Producer, first_of
from ...inductor.sizes import Expr, ceil_div, size_hint
from ..eviction import load_evictions
from ..operands import Operands
from ..plan_types import Atomics, PrivateReplicas
from ..tiling import ATOMIC_WIDTHS, atomic_tiles, has_few_rows, private_tile
from .accumulators import Accumulators


class _Update(NamedTuple):
    """One scatter's part in a launch."""

    operands: Operands
    plan: Atomics
    pointer: Pointer  # by replica, row and column
    message: Producer
    replicas: Expr = 1


def add_in_place(operands: Operands, plan: Atomics, table: ir.TensorBox) -> ir.TensorBox:
    _emit([_direct_update(operands, plan, table)])
    return table


def add_atomically(chains: Sequence[tuple[Sequence[Operands], Atomics]]) -> list[ir.TensorBox]:
    """One result for each chain of scatters into one target. Equal widths share a launch."""
    by_width: dict[tuple[Expr, bool], list[_Update]] = defaultdict(list)
    targets: list[Any] = []
    for chain, plan in chains:
        target = (
            chain[0].stored_base(for_atomics=True) if plan.direct else Accumulators(chain[0], plan)
        )
        targets.append(target)
        for operands in chain:
            if plan.direct:
                update = _direct_update(operands, plan, target)
            else:
                update = _Update(
                    operands, plan, target.pointer, target.message(operands), target.replicas
                )
            # An extreme takes another atomic on the result itself than on an accumulator.
            compares_directly = plan.direct and operands.problem.combiner != "sum"
            by_width[update.message.extents[1], compares_directly].append(update)
    for updates in by_width.values():
        _emit(updates)
    return [one.result() if isinstance(one, Accumulators) else one for one in targets]


def add_privately(operands: Operands, plan: PrivateReplicas) -> ir.TensorBox:
    return accumulate(operands, plan).result()


def accumulate(
    operands: Operands, plan: Atomics | PrivateReplicas, when: Gate = OPEN
) -> Accumulators:
    """Accumulators that hold all entries, in the calls for which the gate is open."""
    accumulators = Accumulators(operands, plan, when)
    width, message = accumulators.columns, accumulators.message(operands)
    if isinstance(plan, Atomics):
        _emit([_Update(operands, plan, accumulators.pointer, message, accumulators.replicas)], when)
        return accumulators
    launch = Launch(
        "private_replicas",
        configs=lambda _: [private_tile(int(width) if width.is_number else None)],
        grid=lambda tile: ceil_div(plan.replicas, tile["ENTRIES"]),
        sizes={"entries": operands.entries, "width": width, "REPLICAS": plan.replicas},
        producers={"row_of": operands.row_producer(), "message": message},
        updates={"accumulator": accumulators.pointer},
        decisions=[Decision(operands.site.node, plan.reason)],
        load_eviction=load_evictions(operands, operands.message_producer()),
        when=when,
    )
    emit(launch, operands.device)
    return accumulators


def _direct_update(operands: Operands, plan: Atomics, table: ir.TensorBox) -> _Update:
    offset, reduction = operands.offsets_in(table), operands.reduction
    pointer = Pointer(table, lambda replica, row, column: offset(row, column))
    message = Producer(
        lambda *at: reduction.for_atomic(operands.message(*at)),
        [operands.entries, operands.width],
        reduction.value_type,
    )
    return _Update(operands, plan, pointer, message)


def _emit(updates: Sequence[_Update], when: Gate = OPEN) -> None:
    operands, plan, _, message, _ = updates[0]
    gpu, (entries, width), (dtype,) = operands.gpu, message.extents, message.dtypes
    monoid, atomic = operands.reduction.atomic(plan.direct)

    def combine_run(began: Any, total: Any, begins: Any, value: Any) -> tuple[Any, Any]:
        """Unlike that of `monoids.segmented`, its flag is a predicate and not a word."""
        (both,) = monoid.combine(INDUCTOR, [total], [value])
        return ops.logical_or(began, begins), ops.where(begins, value, both)

    def merging(update: _Update) -> str | None:
        problem = update.operands.problem
        if has_few_rows(problem, gpu):
            return "rows"
        is_long = problem.entries * problem.width >= gpu.costs.merged_atomic_elements
        return "runs" if update.plan.large or is_long else None

    # The fewest rows ask most of the tile.
    problem = min((update.operands.problem for update in updates), key=lambda one: one.rows)
    launch = Launch(
        "atomic_rows",
        configs=lambda _: [],
        grid=lambda tile: ceil_div(entries, tile["ENTRIES"]) * ceil_div(width, tile["COLUMNS"]),
        sizes={"entries": entries, "width": width}
        | {f"replicas{n}": update.replicas for n, update in enumerate(updates)},
        options={
            "atomic": atomic,
            "bits_type": f"tl.int{8 * dtype.itemsize}",
            "has_vector_atomic": (atomic, dtype) == ("tl.atomic_add", torch.float32)
            and gpu.has_vector_atomics,
            "merges": list(map(merging, updates)),
        },
        producers={
            "rows_of": [update.operands.row_producer() for update in updates],
            "messages": [update.message for update in updates],
        },
        functions=monoid_functions(monoid)
        | {"combine_run": Function(combine_run, [torch.bool, dtype] * 2)},
        updates={f"accumulator{n}": update.pointer for n, update in enumerate(updates)},
        aligned=[width],
        decisions=[Decision(update.operands.site.node, update.plan.reason) for update in updates],
        # What siblings share must stay in the cache until the last of them has read it.
        load_eviction=load_evictions(operands, operands.message_producer())
        if len(updates) == 1
        else lambda name: None,
    )

    def variant(typical: int, widest: int | None) -> Launch:
        sized = problem if width.is_number else replace(problem, width=typical)
        tiles = atomic_tiles(sized, gpu, typical, plan.large, plan.tune)
        return replace(launch, configs=lambda _: tiles, when=when & in_order([(widest, width)]))

    ranges = size_ranges(size_hint(width), () if width.is_number else ATOMIC_WIDTHS)
    emit(first_of([variant(*pair) for pair in ranges]), operands.device)
