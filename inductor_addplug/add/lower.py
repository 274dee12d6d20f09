"""From the nodes of a kernel that stock has fused to the launch of a template for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from .. import report
from ..graph.nodes import value
from ..hardware.targets import Gpu
from ..inductor.gates import in_order
from ..inductor.launch import Decision, Launch, Space
from ..inductor.scheduling import origins
from ..inductor.sizes import Expr, MixedRadixIndex, ceil_div, product, unravel
from ..report import Refusal
from ..settings import Settings
from ..sites.add import is_add
from .plan import AddPlan, plan_add
from .problem import finest_extents, problem_of


def pointwise_launch(
    nodes: Sequence[Any], host: str | None, gpu: Gpu, settings: Settings
) -> Launch | None:
    """`host` is the template of ours that these nodes are already fused into, if any."""
    neighbours = origins(nodes)
    adds = [node for node in neighbours if is_add(node)]
    if not adds:
        return None
    hosted = Refusal("it is fused into a scatter or scan")
    plan = hosted if host else _plan(nodes, adds, gpu, settings)
    if isinstance(plan, Refusal):
        for add in adds:
            report.record(add, host, plan.reason, neighbours if host else ())
        return None
    # Two kernels may fuse their products and sums differently, and so differ in the last bit.
    yields = not (settings.takes_all or settings.deterministic)
    return replace(_launch(plan, adds, finest_extents(nodes)), yields_to_stock=yields)


def _launch(plan: AddPlan, adds: Sequence[Node], extents: Sequence[Expr]) -> Launch:
    build = _flat_launch if plan.template == "flat_tiles" else _tiled_launch
    return Launch(
        plan.template,
        configs=lambda _: plan.tiles,
        decisions=[Decision(add, plan.reason) for add in adds],
        # Keeping the loads of a transposing tile in the cache makes it 2% faster.
        load_eviction=lambda _: None if plan.transposed_axis is None else "evict_last",
        otherwise=_launch(plan.otherwise, adds, extents) if plan.otherwise else None,
        **build(plan, extents),
    )


def _plan(
    nodes: Sequence[Any], adds: Sequence[Node], gpu: Gpu, settings: Settings
) -> AddPlan | Refusal:
    if any(node.is_reduction() for node in nodes):
        return Refusal("it is fused into a reduction, where it costs nothing")
    if any(getattr(dep, "mode", None) for node in nodes for dep in node.read_writes.writes) or any(
        dep.is_indirect() for node in nodes for dep in node.read_writes.writes
    ):
        return Refusal("it is fused into a scatter that stock runs")
    if any(value(add).is_complex() for add in adds):
        return Refusal("it is complex")
    problem = problem_of(nodes)
    if 0 in problem.extents or not problem.operands:
        return Refusal("it is empty")
    return plan_add(problem, gpu, settings)


def _flat_launch(plan: AddPlan, extents: Sequence[Expr]) -> dict[str, Any]:
    numel, rows, width = product(extents), product(extents[:-1]), extents[-1]

    def resolve(row: Expr, position: Expr) -> Sequence[Expr]:
        # In the address of a dense operand the row then cancels, leaving the bare position.
        return (0, position) if rows == 1 else (row, position - row * width)

    return {
        "grid": lambda config: ceil_div(numel, config["TILE"]),
        "sizes": {"numel": numel, "width": width},
        "options": {"long_rows": plan.long_rows, "fixed_size": numel.is_number},
        "space": Space([rows, width], lambda row, at: [(row, rows), (at, width)], resolve),
    }


def _tiled_launch(plan: AddPlan, extents: Sequence[Expr]) -> dict[str, Any]:
    *leading, columns = extents
    axis = plan.transposed_axis
    rows = product(leading) if axis is None else leading[axis]
    others = [] if axis is None else leading[:axis] + leading[axis + 1 :]
    planes = product(others)

    def position(plane: Expr, row: Expr, column: Expr) -> MixedRadixIndex:
        slow = list(zip(unravel(plane, others), others, strict=True))
        slow.insert(axis or 0, (row, rows))
        return [*slow, (column, columns)]

    return {
        "grid": lambda config: (
            planes * ceil_div(rows, config["ROWS"]) * ceil_div(columns, config["COLUMNS"])
        ),
        "sizes": {"planes": planes, "rows": rows, "columns": columns},
        "options": {"down_first": plan.down_first, "fixed_size": product(extents).is_number},
        "space": Space([planes, rows, columns], position),
        "aligned": [columns] if axis is None else [rows, columns],
        "when": in_order(
            [(rows, plan.fewest_rows), (columns, plan.fewest_columns), (plan.most_columns, columns)]
        ),
    }
