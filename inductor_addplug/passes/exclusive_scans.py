"""Exclusive scans, as people spell them: a scan with a `cat` or `pad`, and a slice.

Two identities move all of that in front of the scan, where it is inlined into the loads:

    scan(x)[:n]               = scan(x[:n])
    cat([identity, scan(x)])  = scan(cat([identity, x]))
"""

import math
from typing import Any

import torch
from torch._inductor import lowering
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import library
from ..graph.building import call, can_replace, erase_unused, replace
from ..graph.nodes import arguments, context_of, is_pointwise, uniform_value, value
from ..graph.shapes import is_empty
from ..inductor.retarget import obstacle, retarget

aten, prims = torch.ops.aten, torch.ops.prims

_IDENTITIES = {
    aten.cumsum.default: 0,
    aten.cumprod.default: 1,
    aten.logcumsumexp.default: -math.inf,
}
_MOST_INLINED_PARTS = 3


def absorb_shifts(scan: Node) -> Node:
    """The scan that stands in this one's place afterwards."""
    if scan.target is library.scan:
        scan = _spell_out(scan)
    while _identity(scan) is not None and value(scan).ndim:
        axis = arguments(scan)["dim"] % value(scan).ndim
        moved = _move_truncation(scan, axis) or _move_prefix(scan, axis)
        if moved is None:
            break
        scan = moved
    return scan


def inline_concatenations(scan: Node) -> None:
    """Stock would store a `cat` that only this scan reads."""
    pending = list(scan.all_input_nodes)
    while pending:
        node = pending.pop()
        if len(node.users) != 1:
            continue
        if node.target is aten.cat.default and _is_simple_cat(node) and not obstacle(node):
            _inline(node)
        elif is_pointwise(node) or node.target in (aten.slice.Tensor, prims.rev.default):
            pending += node.all_input_nodes


def _identity(scan: Node) -> Any:
    if scan.target is library.scan and scan.args[3:5] == (None, None):
        return library.identity_of(scan.args[2], value(scan).dtype)
    return _IDENTITIES.get(scan.target)


def _spell_out(scan: Node) -> Node:
    """Our own operator's direction and lag, as the flips and pads that every scan understands."""
    x, axis, combine, gate, starts, reverse, lagged = scan.args

    def flip(node: Node) -> Node:
        return call(scan, scan, prims.rev.default, node, [axis]) if reverse else node

    def prepare(node: Node | None) -> Node | None:
        if node is None or not lagged or is_empty(value(node).shape):
            return node and flip(node)
        padding = [0, 0] * (value(node).ndim - 1 - axis) + [1, -1]
        return call(scan, scan, aten.constant_pad_nd.default, flip(node), padding, 0)

    operands = flip(x), axis, combine, prepare(gate), prepare(starts), False, False
    plain = call(scan, scan, library.scan, *operands)
    replace(scan, flip(plain))
    return plain


def _is_simple_cat(cat: Node) -> bool:
    parts = [value(part) for part in cat.args[0]]
    alike = all(part.dtype == value(cat).dtype and not is_empty(part.shape) for part in parts)
    return alike and len(parts) <= _MOST_INLINED_PARTS


def _inline(cat: Node) -> None:
    parts, axis = cat.args[0], arguments(cat)["dim"] % value(cat).ndim
    retarget(cat, lambda lowered: lowering.pointwise_cat(lowered(parts), axis))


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


def _move_prefix(scan: Node, axis: int) -> Node | None:
    if len(scan.users) != 1:
        return None
    (joined,), identity, dtype = scan.users, _identity(scan), value(scan).dtype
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
