"""From a graph's scatter sites to plans, and from each plan to IR."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from .. import report
from ..graph.laziness import fused_gathers, is_expanding
from ..graph.nodes import context_of
from ..graph.shapes import is_empty
from ..hardware.targets import Gpu
from ..inductor.buffers import reader, stored
from ..inductor.launch import freeze_reads
from ..inductor.retarget import Lowered, retarget
from ..inductor.sizes import assert_equal
from ..passes.inplace import may_overwrite_base
from ..settings import Settings
from ..sites.scatter import ScatterSite
from .bag_gradient import gradient_tensors
from .operands import Operands, Tensors
from .plan import ScatterPlan, plan_in_place, plan_scatters
from .problem import problem_of
from .sort.counting import order_by_counting
from .sort.stable import order_stably
from .strategies import atomic, fetch_add, segmented
from .strategies.sddmm import claim_sddmms
from .strategies.segmented import Sorted
from .strategies.single_launch import sum_in_one_launch
from .tables import store_costly_tables

# For each graph being lowered, the ordering of one index.
Shared = WeakKeyDictionary[Any, Sorted]


def claim(sites: Sequence[ScatterSite], gpu: Gpu, settings: Settings) -> None:
    by_index: dict[Hashable, list[ScatterSite]] = defaultdict(list)
    for site in sites:
        if site.is_empty:
            report.record(site.node, None, "it has no entries, so the result is a copy")
            retarget(site.node, functools.partial(_copy_base, site))
        elif is_empty(site.shape):
            op = report.op_name(site.node)
            raise IndexError(f"{op}: index out of bounds for a dimension of size 0")
        else:
            by_index[site.destinations, context_of(site.node)].append(site)

    taken = dict.fromkeys(site.node for sharing in by_index.values() for site in sharing)
    overwriting = {node for node in taken if may_overwrite_base(node, taken)}
    gathers = list(filter(is_expanding, fused_gathers(taken)))
    claim_sddmms(gathers, gpu, settings)
    store_costly_tables(gathers)
    for sharing in by_index.values():
        shared: Shared = WeakKeyDictionary()
        problems = list(map(problem_of, sharing))
        plans = plan_scatters(problems, gpu, settings)
        for site, problem, plan in zip(sharing, problems, plans, strict=True):
            lower, lower_in_place = functools.partial(_lower, site, gpu, plan, shared), None
            # Fresh zeros are better never stored than stored and then updated.
            is_fresh = site.base is not None and site.base.target is torch.ops.aten.full.default
            if site.base is not None and not is_fresh and site.node in overwriting:
                is_input = site.base.op != "call_function"
                if in_place := plan_in_place(problem, plan, is_input, gpu, settings):
                    lower_in_place = functools.partial(_lower_in_place, site, gpu, in_place, lower)
            retarget(site.node, lower, lower_in_place)


def _tensors(site: ScatterSite, lowered: Lowered) -> Tensors:
    for pair in site.unchecked:
        assert_equal(*pair, "a scatter's source must match its target and its index in shape")
    return gradient_tensors(lowered(site.bag)) if site.bag else Tensors.of(site, lowered)


def _copy_base(site: ScatterSite, lowered: Lowered) -> ir.TensorBox:
    return lowering.clone(_tensors(site, lowered).base)


def _lower(site: ScatterSite, gpu: Gpu, plan: ScatterPlan, shared: Shared, lowered: Lowered) -> Any:
    tensors = _tensors(site, lowered)
    operands = Operands(site, tensors, gpu)
    if plan.strategy == "single_launch":
        return sum_in_one_launch(operands, plan)
    if plan.direct or plan.touched_rows_only:
        table = stored(operands.lazy_output(operands.base), operands.layout())
        return _update(site, gpu, tensors._replace(base=table), plan)
    if plan.strategy in ("atomics", "private"):
        return atomic.add_through_accumulators(operands, plan)

    if V.graph not in shared:
        ordering = order_stably(operands, plan) if plan.stable else order_by_counting(operands)
        shared[V.graph] = Sorted(ordering)
    if plan.strategy == "ranks":
        return fetch_add.rank_within_rows(operands, plan, shared[V.graph].ordering)
    if plan.strategy == "replay":
        return fetch_add.serial_fetch_add(operands, plan, shared[V.graph].ordering)
    if plan.strategy == "count":
        report.record(site.node, "segment_lengths", plan.reason)
        return segmented.count_segments(operands, shared[V.graph].ordering)
    return segmented.sum_segments(operands, plan, shared[V.graph])


def _lower_in_place(
    site: ScatterSite, gpu: Gpu, plan: ScatterPlan, otherwise: Any, lowered: Lowered
) -> ir.TensorBox:
    table = lowered(site.base)
    if not _is_plain_storage(table):
        return otherwise(lowered)
    ir.as_storage_and_layout(table, freeze=True)
    # This stores whatever still wants the old values, so it comes before any loader is made.
    V.graph.mark_buffer_mutated(table.get_name())

    def detached(tensor: ir.TensorBox) -> ir.TensorBox:
        # The loads are traced, since a stored tensor would name what its own kernel reads.
        reads_table = table.get_name() in freeze_reads(reader(tensor), tensor.get_size())
        return stored(lowering.clone(tensor)) if reads_table else tensor

    _, indices, source = Tensors.of(site, lowered)
    indices, source = tree_map_only(ir.TensorBox, detached, (indices, source))
    return _update(site, gpu, Tensors(table, indices, source), plan)


def _update(site: ScatterSite, gpu: Gpu, tensors: Tensors, plan: ScatterPlan) -> ir.TensorBox:
    """Scatters into the base itself."""
    operands, table = Operands(site, tensors, gpu), tensors.base
    if plan.direct:
        return atomic.add_directly(operands, plan, table)
    return segmented.sum_segments(operands, plan, Sorted(order_stably(operands, plan)), table)


def _is_plain_storage(tensor: ir.TensorBox) -> bool:
    """Whether it is stored already, with an address of its own for each element."""
    if not ir.is_storage_and_layout(tensor):
        return False
    _, layout = ir.as_storage_and_layout(tensor, freeze=False)
    pairs = zip(layout.size, layout.stride, strict=True)
    return not any(stride == 0 and size != 1 for size, stride in pairs)
