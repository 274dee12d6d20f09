"""From a graph's scatter sites to plans, and from each plan to IR."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from .. import report
from ..graph.laziness import fused_gathers, fused_operands, is_expanding
from ..graph.nodes import has_gaps, readers
from ..graph.shapes import is_empty
from ..hardware.targets import Gpu
from ..inductor.buffers import reader, stored
from ..inductor.launch import freeze_reads
from ..inductor.retarget import Lowered, retarget
from ..inductor.sizes import index_type
from ..passes.inplace import copies_into, copy_returned_part, may_overwrite_base
from ..settings import Settings
from ..sites.scatter import ScatterSite, by_destinations
from .bag_gradient import gradient_tensors
from .detour_plans import plan_with_detours
from .detours import sort_gate
from .lazy_messages import keep_lazy, lazy_messages
from .operands import Operands, Tensors
from .plan import plan_in_place
from .plan_types import (
    Atomics,
    Count,
    InPlace,
    Ordered,
    PrivateReplicas,
    Ranks,
    Replay,
    ScatterPlan,
    Segments,
    SingleLaunch,
    TouchedRows,
)
from .problem import problem_of
from .shared_passes import claim_shared_passes
from .siblings import claim_siblings
from .softmaxes import choose_softmaxes
from .sort.launch import sort
from .sort.nodes import SharedOrdering, insert_sort, read_sort, sort_index
from .sort.plan import plan_radix
from .sort.saving import given_ordering
from .sort.workspace import Workspace, reserve
from .strategies import atomic, fetch_add, segmented
from .strategies.sddmm import claim_sddmms
from .strategies.single_launch import sum_in_one_launch
from .strategies.stock_loop import add_in_stock_loop
from .tables import store_costly_tables
from .totals import TOTALS


def claim(sites: Sequence[ScatterSite], gpu: Gpu, settings: Settings) -> None:
    taken = [site for site in sites if not _claim_empty(site)]
    taken, softmaxes = choose_softmaxes(taken, gpu, settings)
    nodes = dict.fromkeys(site.node for site in taken)
    workspaces: dict[Any, Workspace] = {}
    plans: dict[Node, Any] = {}
    orderings: dict[Node, SharedOrdering] = {}
    in_place = {}
    for sharing in by_destinations(taken):
        own_plans, ordering = _plan_and_sort(sharing, workspaces, gpu, settings)
        for site, plan in zip(sharing, own_plans, strict=True):
            plans[site.node] = plan
            if ordering and isinstance(plan, Ordered):
                orderings[site.node] = ordering
            copy_returned_part(site.node)
            if not site.in_softmax and may_overwrite_base(site.node, nodes):
                in_place[site.node] = _plan_in_place(site, plan, gpu, settings)

    sums = [site for site in taken if not in_place.get(site.node)]
    hosts = claim_shared_passes(softmaxes, sums, plans, orderings, gpu)
    gathers = list(filter(is_expanding, fused_gathers(hosts.get(node, node) for node in nodes)))
    passes = [hosts.get(node, node) for node in nodes if isinstance(plans[node], Segments)]
    dots = [node for node in fused_operands(hosts.values()) if node.target in TOTALS]
    sddmms = claim_sddmms([*gathers, *filter(is_expanding, fused_gathers(dots))], gpu, settings)
    lazy = lazy_messages([*passes, *sddmms], gpu)
    alone = claim_siblings([site for site in taken if site.node not in hosts], plans, in_place, gpu)
    store_costly_tables(gathers)
    keep_lazy(lazy)
    for site in alone:
        ordering, lower_in_place = orderings.get(site.node), None
        lower = functools.partial(_lower, site, gpu, plans[site.node], ordering)
        if update := in_place.get(site.node):
            lower_in_place = functools.partial(_lower_in_place, site, gpu, update, lower)
        retarget(site.node, lower, lower_in_place, ordering and ordering.node)


def _claim_empty(site: ScatterSite) -> bool:
    if site.is_empty:
        report.record(site.node, None, "it has no entries, so the result is a copy")
        retarget(site.node, functools.partial(_copy_base, site))
    elif is_empty(site.shape):
        op = report.op_name(site.node)
        raise IndexError(f"{op}: index out of bounds for a dimension of size 0")
    return site.is_empty


def _plan_and_sort(
    sharing: Sequence[ScatterSite], workspaces: dict[Any, Workspace], gpu: Gpu, settings: Settings
) -> tuple[list[ScatterPlan], SharedOrdering | None]:
    """The plans of the sites that share an index, and their ordering if any of them wants one."""
    given = given_ordering(sharing, settings)
    plans = plan_with_detours(list(map(problem_of, sharing)), gpu, settings, given is not None)
    ordered = [s for s, plan in zip(sharing, plans, strict=True) if isinstance(plan, Ordered)]
    if not ordered:
        return plans, None
    first, wraps = ordered[0], all(site.wraps for site in sharing)
    indices = [index.node for index in first.indices]
    node = given or insert_sort(first, indices, wraps, settings.deterministic)
    geometry = read_sort(given) if given and given.target is sort_index else first
    when = sort_gate(ordered, [plan for plan in plans if isinstance(plan, Ordered)])
    return plans, SharedOrdering(node, geometry, ordered, workspaces, gpu, when)


def _plan_in_place(
    site: ScatterSite, otherwise: ScatterPlan, gpu: Gpu, settings: Settings
) -> InPlace | None:
    # Fresh zeros are better never stored than stored and then updated.
    if site.base is None or site.base.target is torch.ops.aten.full.default:
        return None
    # The caller would see the gaps of the base in the result.
    if has_gaps(site.base) and any(user.op == "output" for user in readers(site.node)):
        return None
    is_input = site.base.op != "call_function" or bool(copies_into(site.base))
    return plan_in_place(problem_of(site), otherwise, is_input, gpu, settings)


def _tensors(site: ScatterSite, lowered: Lowered) -> Tensors:
    return gradient_tensors(lowered(site.bag)) if site.bag else Tensors.of(site, lowered)


def _copy_base(site: ScatterSite, lowered: Lowered) -> ir.TensorBox:
    return lowering.clone(_tensors(site, lowered).base)


def _lower(
    site: ScatterSite, gpu: Gpu, plan: ScatterPlan, shared: SharedOrdering | None, lowered: Lowered
) -> Any:
    tensors = _tensors(site, lowered)
    operands = Operands(site, tensors, gpu)
    match plan:
        case SingleLaunch(in_place=False):
            return sum_in_one_launch(operands, plan)
        case Atomics(in_stock_loop=True):
            return add_in_stock_loop(operands, plan)
        case Atomics():
            return atomic.add_atomically([([operands], plan)])[0]
        case PrivateReplicas():
            return atomic.add_privately(operands, plan)
        case TouchedRows() | SingleLaunch():
            return _update(site, gpu, tensors._replace(base=operands.stored_base()), plan)

    assert shared is not None
    ordering = shared.read(lowered)
    match plan:
        case Segments():
            return segmented.sum_segments([operands], plan, ordering)[0]
        case Count():
            report.record(site.node, "segment_lengths", plan.reason)
            return segmented.count_segments(operands, plan, ordering)
        case Ranks():
            return fetch_add.rank_within_rows(operands, plan, ordering)
        case Replay():
            return fetch_add.serial_fetch_add(operands, plan, ordering)


def _lower_in_place(
    site: ScatterSite, gpu: Gpu, plan: InPlace, otherwise: Any, lowered: Lowered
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


def _update(site: ScatterSite, gpu: Gpu, tensors: Tensors, plan: InPlace) -> ir.TensorBox:
    """Scatters into the base itself."""
    operands, table = Operands(site, tensors, gpu), tensors.base
    if isinstance(plan, Atomics):
        add = add_in_stock_loop if plan.in_stock_loop else atomic.add_in_place
        return add(operands, plan, table)
    if isinstance(plan, SingleLaunch):
        return sum_in_one_launch(operands, plan, table)
    dtype = index_type([site.row_count, site.entry_count])
    radix = plan_radix(operands.problem, gpu, touched_rows_only=True)
    counters = reserve({}, radix, site, [site], dtype)
    _, ordering = sort(operands, radix, counters(), when=sort_gate([site], [plan]))
    return segmented.sum_segments([operands], plan, ordering, table)[0]


def _is_plain_storage(tensor: ir.TensorBox) -> bool:
    """Whether it is stored already, with an address of its own for each element.

    Inductor stores the parts of a `cat` inside it, so an update of either would show in the other.
    """
    if not ir.is_storage_and_layout(tensor):
        return False
    storage, layout = ir.as_storage_and_layout(tensor, freeze=False)
    is_part = isinstance(storage.data.get_output_spec(), ir.NonOwningLayout)
    if is_part or isinstance(storage.data, ir.ConcatKernel):
        return False
    pairs = zip(layout.size, layout.stride, strict=True)
    return not any(stride == 0 and size != 1 for size, stride in pairs)
