"""A scatter so small that one launch matters more than the work that it repeats."""

from torch._inductor import ir

from ...inductor.buffers import emit
from ...inductor.launch import Decision, Launch, Producer
from ...inductor.sizes import ceil_div
from ..operands import Operands
from ..plan import ScatterPlan
from ..tiling import single_launch_tile


def sum_in_one_launch(operands: Operands, plan: ScatterPlan) -> ir.TensorBox:
    rows, entries, width = operands.rows, operands.entries, operands.width
    launch = Launch(
        "single_launch",
        configs=lambda _: [single_launch_tile(operands.problem)],
        grid=lambda tile: rows * ceil_div(width, tile["COLUMNS"]),
        sizes={"rows": rows, "entries": entries, "width": width},
        options={"dtypes": operands.reduction.monoid.dtypes},
        producers={
            "row_of": operands.row_producer(),
            "message": operands.state_producers(
                operands.lifted(operands.message), [entries, width]
            ),
            "base": Producer(operands.base, [rows, width], operands.dtype),
        },
        functions=operands.reduction.functions,
        results=[operands.layout()],
        space=operands.space(),
        decisions=[Decision(operands.site.node, plan.reason)],
    )
    return emit(launch, operands.device)[0]
