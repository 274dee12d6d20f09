"""Adds. One is taken only where that breaks up no kernel that torch_npu would have fused."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from ..graph.nodes import is_pointwise, value
from ..graph.shapes import is_empty, is_one, memory_order, numel_hint
from ..hardware.targets import Ascend
from ..report import Refusal
from ..settings import Settings
from ..sites.add import is_add
from .expressions import Code, is_expressible
from .fusion import FusionGroup
from .spec import KernelSpec

aten = torch.ops.aten

_FEWEST_ELEMENTS = 2**20
_NEIGHBOURHOOD = 256  # how many nodes on each side of an add are looked at
_PRODUCTS = (aten.mm.default, aten.bmm.default)
_REDUCTIONS = (
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("var", "var_mean", "_softmax", "_log_softmax", "prepare_softmax_online"),
)


def claim(node: Node, chip: Ascend, settings: Settings) -> Refusal | None:
    result = value(node)
    if not is_expressible(node):
        return Refusal("an operand is on another device, or of a type that the chip lacks")
    long = [axis for axis in memory_order(result) if not is_one(result.shape[axis])]
    group = FusionGroup(node, {node: range(result.ndim)}, long[:-1], repeating=long[-1:])
    adds = [near for near in (*group.members, *group.producers) if is_add(near)]
    around = [*_fusing(adds, upstream=True), *_fusing(adds, upstream=False)]
    if any(map(_reduces, around)):
        return Refusal("it is fused into a reduction")
    if any(source.target in _PRODUCTS for add in adds for source in add.all_input_nodes):
        return Refusal("it may be fused into a matrix product")
    if is_empty(result.shape):
        return Refusal("it is empty")
    if not settings.takes_all and numel_hint(result.shape) < _FEWEST_ELEMENTS:
        return Refusal("it is too small to gain")
    if not settings.takes_all and _leaves_work(group, around):
        return Refusal("it is fused with a neighbour that our kernel would leave out")
    spec = KernelSpec("add_tiles", chip, group.storing(Code("value")))
    group.commit(spec, result.shape, "its tiles are sized from the Unified Buffer")
    return None


def _passes_fusion_on(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or is_pointwise(node) or is_expressible(node)


def _fusing(adds: list[Node], upstream: bool) -> Iterator[Node]:
    """The nodes on one side that only pointwise nodes and views separate from these."""
    seen, queue = set(adds), list(adds)
    for node in queue:
        for near in node.all_input_nodes if upstream else node.users:
            if near not in seen and len(seen) < _NEIGHBOURHOOD:
                seen.add(near)
                yield near
                if _passes_fusion_on(near):
                    queue.append(near)


def _reduces(node: Node) -> bool:
    return getattr(node.target, "_opname", None) in _REDUCTIONS and not is_pointwise(node)


def _leaves_work(group: FusionGroup, around: list[Node]) -> bool:
    """Whether a pointwise neighbour would need a pass over as much memory to itself."""
    size = numel_hint(value(group.site).shape)
    return any(
        node not in group.members
        and node not in group.producers
        and (is_expressible(node) or torch.Tag.pointwise in getattr(node.target, "tags", ()))
        and isinstance(value(node), torch.Tensor)
        and numel_hint(value(node).shape) >= size
        for node in around
    )
