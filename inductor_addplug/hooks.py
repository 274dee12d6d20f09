"""What the plugin does at each point where a compilation calls it. `backend.py` has the order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from . import add, lowerings, npu_backend, report, scan, scatter, survey
from .graph.captured import first_result, name_of, tensor_calls
from .graph.nodes import device_of, in_backward
from .hardware.targets import Ascend, Gpu, target_of
from .inductor.launch import Launch
from .inductor.retarget import obstacle
from .inductor.scheduling import install_scheduling
from .passes.bincount_type import correct_bincount
from .passes.cumprod_gradient import differentiate_by_scan
from .passes.expanded_targets import family_of_update, refuse_expanded_target
from .passes.extremes import store_compared_operands
from .passes.function_scan_gradient import differentiate_by_adjoints
from .passes.rematerialize import recompute_gathers, recompute_weights
from .report import Refusal
from .scatter.hidden import differentiate_by_gathers, forget_summed_data
from .settings import FAMILIES, Settings, with_torch_modes
from .workarounds import partitioner
from .workarounds.alpha import fold_alpha
from .workarounds.constant_cumsum import endangered_cumsums
from .workarounds.returned_views import view_the_inputs


def correct_captured(module: GraphModule, settings: Settings) -> None:
    for node, forward_mode in tensor_calls(module):
        device = first_result(node).device
        if (family := family_of_update(node)) and _is_enabled(family, device, settings):
            refuse_expanded_target(node)
        family = "scatter" if name_of(node).startswith("index_add") else "add"
        if _is_enabled(family, device, settings):
            fold_alpha(node)
        if isinstance(gpu := _target("scatter", device, settings), Gpu):
            correct_bincount(node)
            differentiate_by_gathers(node, forward_mode, gpu, with_torch_modes(settings))
        if _is_enabled("scan", device, settings):
            differentiate_by_scan(node, forward_mode)
            differentiate_by_adjoints(node, forward_mode)


def plan_backward(graph: Graph, settings: Settings) -> None:
    backward = torch.ops.aten._segment_reduce_backward.default
    for node in graph.find_nodes(op="call_function", target=backward):
        if isinstance(_target("scatter", device_of(node), settings), Gpu) and not obstacle(node):
            forget_summed_data(node)
    gpus = _on_gpus("scatter", graph.nodes, settings)
    scatters = list(gpus)
    scan_gpus = _on_gpus("scan", graph.nodes, settings)
    scans = list(scan_gpus)
    store_compared_operands([*scatters, *scans])
    partitioner.save_with_true_strides(scatters)
    recompute_gathers(scatters)
    if scatters or scans:
        partitioner.save_before_overwriting(graph)
    settings = with_torch_modes(settings)
    if any(map(in_backward, scans)):
        for (_, gpu), sites in _read(scan_gpus, lambda *_: None).items():
            scan.plan_recomputation(sites, gpu, settings)
    if any(map(in_backward, scatters)):
        for gpu, sites in _scatter_sites(gpus).items():
            sites, softmaxes = scatter.choose_softmaxes(sites, gpu, settings)
            recompute_weights(softmaxes)
            scatter.save_orderings(sites, gpu, settings)


def claim_early(graph: Graph, settings: Settings) -> None:
    settings = with_torch_modes(settings)
    view_the_inputs(graph, lambda node: _is_ours(device_of(node), settings))
    npu_backend.claim(graph, settings)
    # They go one by one, because only the later hook may reorder the graph to group them.
    for node, gpu in _on_gpus("scan", endangered_cumsums(graph), settings).items():
        _claim({node: gpu}, settings)


def claim(graph: Graph, settings: Settings) -> None:
    settings = with_torch_modes(settings)
    scatter.follow_links(graph)
    _split_totals(graph, settings)
    _spell_out_hidden(graph, settings)
    _update_through_reshapes(graph, settings)
    survey.see_sites(graph.nodes)
    for node in graph.nodes:
        family = lowerings.family_of(node)
        if family and isinstance(refusal := _target(family, device_of(node), settings), Refusal):
            report.record(node, None, refusal.reason)
    for family in ("scatter", "scan"):
        _claim(_on_gpus(family, graph.nodes, settings), settings)
    scatter.claim_lone_sorts(graph, lambda node: target_of(device_of(node), settings))


def schedule(nodes: Sequence[Any], settings: Settings) -> None:
    settings = with_torch_modes(settings)

    def pointwise_launch(fused: Sequence[Any], host: str | None) -> Launch | None:
        gpu = _target("add", fused[0].get_device(), settings) if fused else None
        return add.pointwise_launch(fused, host, gpu, settings) if isinstance(gpu, Gpu) else None

    survey.see_schedule(nodes)
    install_scheduling(nodes, lambda device: _is_ours(device, settings), pointwise_launch)


def _spell_out_hidden(graph: Graph, settings: Settings) -> None:
    for node in [node for node in graph.nodes if node.target in lowerings.HIDDEN]:
        target = _target("scatter", device_of(node), settings)
        if isinstance(target, Ascend):
            target = Refusal("on an NPU it stays with torch_npu")
        if isinstance(target, Refusal):
            report.record(node, None, target.reason)
        elif refusal := obstacle(node) or lowerings.HIDDEN[node.target](node, target, settings):
            report.record(node, None, refusal.reason)


def _update_through_reshapes(graph: Graph, settings: Settings) -> None:
    if graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        for sites in _scatter_sites(_on_gpus("scatter", graph.nodes, settings)).values():
            scatter.write_back_into_reshapes(graph, {site.node for site in sites if site.base})


def _split_totals(graph: Graph, settings: Settings) -> None:
    for total in [node for node in graph.nodes if node.target in scatter.TOTALS]:
        gpu = _target("scatter", device_of(total), settings)
        if not isinstance(gpu, Gpu) or obstacle(total):
            continue
        if gather := scatter.unsplit_gather(total, gpu, settings):
            sites = _scatter_sites(_on_gpus("scatter", graph.nodes, settings)).get(gpu, [])
            scatter.split_total(total, gather.axis, sites, gpu, settings)


def _scatter_sites(nodes: dict[Node, Gpu]) -> dict[Gpu, list[Any]]:
    """A look ahead, which reports nothing."""
    batches = _read(nodes, lambda *_: None).items()
    return {gpu: sites for (lower, gpu), sites in batches if lower is scatter.claim}


def _claim(nodes: dict[Node, Gpu], settings: Settings) -> None:
    """Reads each node into a site, and hands the sites to their lowerings."""
    rewritten: dict[Node, Gpu] = {}
    for node, gpu in nodes.items():
        rewritten |= dict.fromkeys([node] if obstacle(node) else lowerings.rewrite(node), gpu)
    survey.see_sites(rewritten)
    sites = _read(rewritten, lambda node, refusal: report.record(node, None, refusal.reason))
    for (lower, gpu), batch in sites.items():
        lower(batch, gpu, settings)


def _read(
    nodes: dict[Node, Gpu], decline: Callable[[Node, Refusal], None]
) -> dict[tuple[lowerings.Claim, Gpu], list[Any]]:
    sites = defaultdict(list)
    for node, gpu in nodes.items():
        form = lowerings.form_of(node)
        site = form and form.read(node)
        if refusal := site if isinstance(site, Refusal) else obstacle(node):
            decline(node, refusal)
        elif form and form.claim:
            sites[form.claim, gpu].append(site)
    return sites


def _on_gpus(family: str, nodes: Iterable[Node], settings: Settings) -> dict[Node, Gpu]:
    members = (node for node in nodes if lowerings.family_of(node) == family)
    targets = {node: _target(family, device_of(node), settings) for node in members}
    return {node: target for node, target in targets.items() if isinstance(target, Gpu)}


def _is_ours(device: torch.device, settings: Settings) -> bool:
    return any(_is_enabled(family, device, settings) for family in FAMILIES)


def _is_enabled(family: str, device: torch.device, settings: Settings) -> bool:
    return family not in settings.disable and not isinstance(target_of(device, settings), Refusal)


def _target(family: str, device: torch.device, settings: Settings) -> Gpu | Ascend | Refusal:
    """On Ascend, `npu_backend` reports a disabled family itself."""
    target = target_of(device, settings)
    if family in settings.disable and not isinstance(target, Ascend):
        return Refusal.disabled(family)
    return target
