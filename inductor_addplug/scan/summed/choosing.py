"""Which scans keep their states in registers, and which are run again in backward to that end."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from torch._inductor import config
from torch.fx import Node

from ...graph.laziness import stored_operands
from ...graph.nodes import ancestors, in_backward, readers
from ...hardware.targets import Gpu
from ...inductor.retarget import Lowering, obstacle
from ...passes.closures import simplify_function
from ...passes.matrix_vector import spell_out_products
from ...passes.rematerialize import recompute_states
from ...settings import Settings
from ...sites.scan import ScanSite, read
from ...sites.summed_scans import (
    SummedScans,
    has_lanes_of,
    is_mirrored,
    read_summed_scans,
    readers_of,
)
from ..problem import problem_of
from .merging import can_merge, merge
from .plan import round_trip_tiles, walk_tiles
from .round_trip import lower_round_trip, tile_axes
from .walk import lower_walk, slot_label

Counts = Callable[[Node], bool]


def claim_walk(site: ScanSite, gpu: Gpu, settings: Settings) -> bool:
    """The site must run from the start, with no lag."""
    if not _may_take(site, settings):
        return False
    _spell_out(site, gpu, settings)
    if found := _walk(site, gpu, settings):
        merge(*found)
    return bool(found)


def claim_round_trips(sites: Sequence[ScanSite], gpu: Gpu, settings: Settings) -> list[ScanSite]:
    """Returns the sites that are left."""
    taken: set[Node] = set()
    for site, back in _pairs(sites, settings, lambda node: True):
        if site.function:
            simplify_function(site.node)
        site, early = cast(ScanSite, read(site.node)), ancestors(back.node)
        # Under checkpointing the gradient may need the forward sum, which then gets a walk first.
        walk = _walk(site, gpu, settings, early.__contains__)
        later = set(site.node.graph.nodes) - (early if walk else set())
        if found := _round_trip(site, back, gpu, settings, later.__contains__):
            for launch in filter(None, (walk, found)):
                merge(*launch)
            taken |= {site.node, back.node}
    return [site for site in sites if site.node not in taken]


def plan_recomputation(sites: Sequence[ScanSite], gpu: Gpu, settings: Settings) -> None:
    """In the joint graph. Backward gets a scan of its own where neither then stores its states."""
    for site, back in _pairs(sites, settings, in_backward):
        if in_backward(site.node) or any(map(stored_operands, site.operands)):
            continue
        _spell_out(site, gpu, settings)
        forward = _walk(site, gpu, settings, lambda node: not in_backward(node))
        # A last state is a view, for which the partitioner would save or repeat all the states.
        if not forward or any(_is_needed_later(last.node) for last in forward[0].lasts):
            continue
        if _round_trip(site, back, gpu, settings, in_backward):
            recompute_states(forward[0])


def _is_needed_later(last: Node) -> bool:
    return any(map(in_backward, readers(last)))


def _may_take(site: ScanSite, settings: Settings) -> bool:
    # With the first setting the user wants the states rounded, as eager stores them.
    return site.has_steps and not config.emulate_precision_casts and not settings.batch_invariant


def _pairs(
    sites: Sequence[ScanSite], settings: Settings, counts: Counts
) -> Iterator[tuple[ScanSite, ScanSite]]:
    """Each scan from the far end, with the scan from the start whose readers lie nearest to it."""
    sites = [site for site in sites if _may_take(site, settings)]
    backs = [site for site in sites if site.reverse or is_mirrored(site)]
    firsts = {
        site.node: (site, reader)
        for site in sites
        if not (site.reverse or site.lagged or is_mirrored(site))
        and (reader := next(filter(counts, readers_of([site.node])[1]), None))
    }
    places = {node: n for n, node in enumerate(sites[0].node.graph.nodes)} if backs else {}
    for back in backs:
        alike = [pair for pair in firsts.values() if has_lanes_of(pair[0], back)]
        if alike:
            site, _ = min(alike, key=lambda pair: abs(places[pair[1]] - places[back.node]))
            del firsts[site.node]
            yield site, back


def _spell_out(site: ScanSite, gpu: Gpu, settings: Settings) -> None:
    def is_wanted(product: Node, slots: int) -> bool:
        return not obstacle(product) and bool(walk_tiles(problem_of([site]), slots, gpu, settings))

    spell_out_products(site.node, is_wanted)


def _walk(
    site: ScanSite, gpu: Gpu, settings: Settings, counts: Counts = lambda node: True
) -> tuple[SummedScans, Lowering] | None:
    summed = read_summed_scans([site], counts)
    if not summed or (slot := slot_label(summed)) is None or not can_merge(summed):
        return None
    tiles = walk_tiles(problem_of([site]), summed.sizes[slot], gpu, settings)
    return (summed, functools.partial(lower_walk, summed, tiles)) if tiles else None


def _round_trip(
    site: ScanSite, back: ScanSite, gpu: Gpu, settings: Settings, counts: Counts = lambda node: True
) -> tuple[SummedScans, Lowering] | None:
    summed = read_summed_scans([site, back], counts)
    if not summed or not (axes := tile_axes(summed)) or not can_merge(summed):
        return None
    tiles = round_trip_tiles(problem_of([site]), summed.sizes[axes.slot], gpu, settings)
    return (summed, functools.partial(lower_round_trip, summed, axes, tiles)) if tiles else None
