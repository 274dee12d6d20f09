"""A scatter whose rows each have so few entries to choose from that one launch beats a sort."""

from typing import Any

import torch
from torch._inductor import ir

from ...inductor.buffers import emit
from ...inductor.launch import Decision, Launch, Producer
from ...inductor.sizes import Expr
from ..heads import Heads
from ..operands import Operands
from ..plan import SingleLaunch
from ..tiling import single_launch_tile


def sum_in_one_launch(operands: Operands, plan: SingleLaunch) -> ir.TensorBox:
    rows, width, batch_entries = operands.rows, operands.width, operands.problem.batch_entries

    def destination(row: Expr, nth: Expr) -> Any:
        return operands.row_at(operands.in_batch(row, nth))

    def message(row: Expr, nth: Expr, column: Expr) -> Any:
        return operands.message_at(operands.in_batch(row, nth), column)

    launch = Launch(
        "single_launch",
        configs=lambda _: [single_launch_tile(operands.problem)],
        grid=lambda tile: Heads(1, width).tile_count(rows, tile),
        sizes={"rows": rows, "batch_entries": batch_entries, "width": width},
        options={"dtypes": operands.reduction.monoid.dtypes},
        producers={
            "destination_of": Producer(destination, [rows, batch_entries], torch.int64),
            "message": operands.state_producers(
                operands.lifted(message), [rows, batch_entries, width]
            ),
            "base": Producer(operands.base, [rows, width], operands.dtype),
        },
        functions=operands.reduction.functions,
        results=[operands.layout()],
        space=operands.space(),
        decisions=[Decision(operands.site.node, plan.reason)],
    )
    return emit(launch, operands.device)[0]
