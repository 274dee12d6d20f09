"""Values that are compared with their own maximum or minimum.

The gradient of `scatter_reduce(..., "amax")` finds the winners by `message == maximum[index]`.
Inductor may compute `message` again for that test: without rounding it to half precision, or with
another fused multiply-add. Then nothing wins, and the gradient is 0 / 0. So such a value is stored
once, and the reduction and the test both read that copy.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.building import call
from ..graph.nodes import (
    GATHERS,
    arguments,
    fuses,
    is_alias,
    reached,
    readers,
    uniform_value,
    value,
    viewed,
)

aten, prims = torch.ops.aten, torch.ops.prims

_COMPARISONS = tuple(getattr(aten, name).Tensor for name in ("eq", "ne", "ge", "le", "gt", "lt"))
_MOVES = (*GATHERS, aten.cat.default, aten.clone.default, prims.rev.default)
_EXACT_IN_ANY_TYPE = (0, 1, -1, math.inf, -math.inf)

torch.library.define("addplug::materialize", "(Tensor x) -> Tensor")
torch.library.impl("addplug::materialize", "CompositeExplicitAutograd", torch.clone)
materialize = torch.ops.addplug.materialize.default


@lowering.register_lowering(materialize, type_promotion_kind=None)
def _lower_materialize(x: Any) -> Any:
    """The graph takes the result for a new tensor, so nobody else may hold its memory."""
    node = V.current_node
    is_only_reader = readers(viewed(node.args[0])) == [node]
    storage = x.data.unwrap_view() if isinstance(x.data, ir.BaseView) else x.data
    may_fuse = isinstance(getattr(storage, "data", storage), ir.Loops | ir.ComputedBuffer)
    if may_fuse and x.get_dtype().itemsize < torch.float32.itemsize:
        x, is_only_reader = _rounded(x), True
    x.realize()
    return x if is_only_reader and x.get_name() not in V.graph.graph_inputs else lowering.clone(x)


def _rounded(x: Any) -> Any:
    """A reader that is fused with the store would otherwise get the value in full precision."""
    dtype = x.get_dtype()

    def round_once(number: Any) -> Any:
        return ops.to_dtype(ops.to_dtype(number, dtype, use_compute_types=False), dtype)

    return lowering.make_pointwise(round_once)(x)


def store_compared_operands(sites: Iterable[Node]) -> None:
    for site in filter(_is_extreme, sites):
        derived = reached([site], lambda node: filter(_passes_values_on, node.users))
        compared = _inexact_sources(node for node in derived if node.target in _COMPARISONS)
        for node in _inexact_sources([site]):
            if node in compared:
                _store(node, is_saved=not _is_recomputed(site))


def _is_extreme(site: Node) -> bool:
    if site.target in (aten.cummax.default, aten.cummin.default):
        return True
    given = arguments(site) if isinstance(site.target, torch._ops.OpOverload) else {}
    return given.get("reduce", given.get("combine")) in ("amax", "amin", "max", "min")


def _passes_values_on(node: Node) -> bool:
    return fuses(node) or node.target in (*_MOVES, aten.constant_pad_nd.default)


def _inexact_sources(nodes: Iterable[Node]) -> list[Node]:
    """The nearest floats that these nodes need, and whose bits may depend on the kernel."""
    operands = (source for node in nodes for source in node.all_input_nodes)
    sources = reached(operands, lambda node: node.all_input_nodes if _is_exact(node) else ())
    return [
        node
        for node in sources
        if node.op == "call_function"
        and _is_float(node)
        and not _is_exact(node)
        and uniform_value(node) not in _EXACT_IN_ANY_TYPE
        and node.target is not materialize
    ]


def _is_float(node: Node) -> bool:
    return isinstance(fake := node.meta.get("val"), torch.Tensor) and fake.is_floating_point()


def _is_exact(node: Node) -> bool:
    """Whether the node gives the same bits wherever it is computed, if its operands do."""
    if is_alias(node) or node.target in _MOVES:
        return True
    rounds_once = node.target in (aten.mul.Tensor, prims.convert_element_type.default)
    return rounds_once and _is_float(node) and value(node).dtype.itemsize >= 4


def _is_recomputed(site: Node) -> bool:
    """Whether backward runs the reduction again, as part of the user's checkpoint."""
    region = site.meta.get("ac_graph_id")
    # Stock saves a result that passes straight into the next checkpoint.
    return must_recompute(site) and all(
        user.meta.get("ac_graph_id", region) == region for user in site.users
    )


def _store(node: Node, is_saved: bool) -> None:
    stored = call(node.next, node, materialize, node)
    node.replace_all_uses_with(stored, lambda user: user is not stored)
    if is_saved:
        stored.meta["recompute"] = CheckpointPolicy.MUST_SAVE
