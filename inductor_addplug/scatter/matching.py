"""Matching: a scatter so small that one launch matters more than the work it repeats."""

from torch._inductor import ir

from ..inductor.buffers import emit
from ..inductor.launch import Decision, Launch, Producer
from ..inductor.sizes import ceil_div
from .operands import Operands
from .plan import ScatterPlan
from .tiling import matching_tile


def sum_by_matching(operands: Operands, plan: ScatterPlan) -> ir.TensorBox:
    rows, entries, width = operands.rows, operands.entries, operands.width
    launch = Launch(
        "matching_entries",
        configs=lambda _: [matching_tile(operands.site.problem)],
        programs=lambda tile: rows * ceil_div(width, tile["COLUMNS"]),
        sizes={"rows": rows, "entries": entries, "width": width},
        producers={
            "row_of": operands.row_producer(),
            "message": operands.message_producer(),
            "base": Producer(operands.base, [rows, width], operands.dtype),
        },
        functions=operands.reduction.functions,
        results=[operands.layout()],
        space=operands.space(),
        decisions=[Decision(operands.site.node, plan.reason)],
    )
    return emit(launch, operands.device)[0]
