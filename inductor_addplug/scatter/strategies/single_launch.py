"""A scatter whose rows each have so few entries to choose from that one launch beats a sort."""

from typing import Any

import torch
from torch._inductor import ir

from ...inductor.buffers import emit
from ...inductor.launch import Decision, Launch, Pointer, Producer
from ...inductor.sizes import Expr
from ..heads import Heads
from ..operands import Operands, Place
from ..plan_types import SingleLaunch
from ..tiling import single_launch_tile


def sum_in_one_launch(
    operands: Operands, plan: SingleLaunch, table: ir.TensorBox | None = None
) -> ir.TensorBox:
    """A new tensor, or `table` updated in place."""
    problem, width, in_place = operands.problem, operands.width, table is not None
    # In place there is a lane for each entry, not for each row, and all form one batch.
    lanes = operands.entries if in_place else operands.rows
    batch_entries = problem.entries if in_place else problem.batch_entries

    def place(row: Expr, nth: Expr) -> Place:
        return operands.place(nth) if in_place else operands.in_batch(row, nth)

    def message(row: Expr, nth: Expr, column: Expr) -> Any:
        return operands.message_at(place(row, nth), column)

    extents = [operands.rows, batch_entries]
    launch = Launch(
        "single_launch",
        configs=lambda _: [single_launch_tile(problem, in_place)],
        grid=lambda tile: Heads(1, width).tile_count(lanes, tile),
        sizes={"lanes": lanes, "batch_entries": batch_entries, "width": width},
        options={"dtypes": operands.reduction.monoid.dtypes, "in_place": in_place},
        producers={
            "destination_of": Producer(
                lambda *at: operands.row_at(place(*at)), extents, torch.int64
            ),
            "message": operands.state_producers(operands.lifted(message), [*extents, width]),
            "base": Producer(operands.base, [operands.rows, width], operands.dtype),
        },
        functions=operands.reduction.functions,
        updates={"table": Pointer(table, operands.offsets_in(table))} if in_place else {},
        results=[] if in_place else [operands.layout()],
        space=None if in_place else operands.space(),
        decisions=[Decision(operands.site.node, plan.reason)],
    )
    return [*emit(launch, operands.device), table][0]
