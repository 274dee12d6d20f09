"""Exclusive scans, as people write them: a scan with a `cat` or `pad`, and a slice.

Two identities move all of that in front of the scan, where it is inlined into the loads:

    scan(x)[:n]               = scan(x[:n])
    cat([identity, scan(x)])  = scan(cat([identity, x]))
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph.building import call, can_replace, erase_unused, replace
from ..graph.nodes import arguments, context_of, uniform_value, value
from ..monoids import identity_of
from ..report import Refusal
from ..sites.scan import ScanSite, read

aten, prims = torch.ops.aten, torch.ops.prims


def absorb_shifts(scan: Node) -> Node:
    """Returns the scan that stands in this one's place afterwards."""
    while (identity := _identity(read(scan))) is not None:
        axis = arguments(scan)["dim"] % value(scan).ndim
        moved = _move_truncation(scan, axis) or _move_prefix(scan, axis, identity)
        if moved is None:
            break
        scan = moved
    return scan


def _identity(site: ScanSite | Refusal) -> Any:
    """None where the rules do not apply: to all but a single value under a named combiner."""
    if isinstance(site, Refusal) or not site.combiner or not site.shape or site.helper_count:
        return None
    is_single = isinstance(value(site.node), torch.Tensor)
    return identity_of(site.combiner, site.outputs[0].dtype) if is_single else None


def _move_truncation(scan: Node, axis: int) -> Node | None:
    cuts = list(scan.users)
    if not cuts or not all(_keeps_start(cut, axis) and cut.args == cuts[0].args for cut in cuts):
        return None
    first = next(node for node in scan.graph.nodes if node in scan.users)
    shorter = call(first, first, aten.slice.Tensor, scan.args[0], *first.args[1:])
    return _rescan(scan, shorter, cuts, first)


def _keeps_start(node: Node, axis: int) -> bool:
    if node.target is not aten.slice.Tensor or node.kwargs or "unbacked_bindings" in node.meta:
        return False
    given = arguments(node)
    return given["dim"] % value(node).ndim == axis and not given["start"] and given["step"] == 1


def _move_prefix(scan: Node, axis: int, identity: float) -> Node | None:
    if len(scan.users) != 1:
        return None
    (joined,), dtype = scan.users, value(scan).dtype
    is_cat = joined.target is aten.cat.default and _prepends(joined, scan, axis, identity)
    is_pad = joined.target is aten.constant_pad_nd.default and _pads_front(joined, axis, identity)
    if not (is_cat or is_pad):
        return None
    source = scan.args[0]
    if value(source).dtype != dtype:
        source = call(joined, scan, prims.convert_element_type.default, source, dtype)
    operand: Any = [joined.args[0][0], source] if is_cat else source
    longer = call(joined, joined, joined.target, operand, *joined.args[1:], **joined.kwargs)
    return _rescan(scan, longer, [joined], joined)


def _prepends(cat: Node, scan: Node, axis: int, identity: float) -> bool:
    front, *rest = cat.args[0]
    fits = value(front).dtype == value(scan).dtype and value(front).ndim == value(scan).ndim
    along = arguments(cat)["dim"] % value(cat).ndim == axis
    return rest == [scan] and fits and along and uniform_value(front) == identity


def _pads_front(pad: Node, axis: int, identity: float) -> bool:
    given = arguments(pad)
    amounts = [value(amount) for amount in given["pad"]]
    front = 2 * (value(pad).ndim - 1 - axis)
    return given["value"] == identity and all(
        statically_known_true(amount >= 0 if place == front else amount == 0)
        for place, amount in enumerate(amounts)
    )


def _rescan(scan: Node, source: Node, replaced: list[Node], place: Node) -> Node | None:
    """Puts the scan of `source` in the place of `replaced`, unless that could be noticed."""
    new = call(place, scan, scan.target, source, *scan.args[1:], **scan.kwargs)
    if not all(context_of(old) == context_of(scan) and can_replace(old, new) for old in replaced):
        erase_unused({new})
        return None
    for old in replaced:
        replace(old, new)
    scan.graph.erase_node(scan)
    return new
