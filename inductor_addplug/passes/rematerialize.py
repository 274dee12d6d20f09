"""Gathers and scans that backward repeats, so that their results are not saved.

It sees the joint graph.
"""

from collections.abc import Sequence

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.building import call
from ..graph.laziness import (
    fused_gathers,
    fused_operands,
    is_expanding,
    is_lazy,
    is_read_by_backward,
)
from ..graph.nodes import (
    DTYPES,
    GATHERS,
    fuses,
    in_backward,
    is_alias,
    is_pointwise,
    reached,
    readers,
    value,
    viewed,
)
from ..graph.shapes import numel_hint, size_hint
from ..hardware.targets import SECTOR_BYTES
from ..sites.summed_scans import SummedScans
from .softmax import EdgeSoftmax

aten = torch.ops.aten

_WIDENING_VIEWS = (aten.expand.default, aten.unsqueeze.default, aten.view.default)


def recompute_gathers(scatters: Sequence[Node]) -> None:
    """Saves tables and indices in place of the rows that were gathered, and saves no zeros."""
    copies: dict[Node, Node] = {}
    # A complex gather runs in ATen, and Inductor may fail to save a complex table.
    for gather in (node for node in fused_gathers(scatters) if value(node).dtype in DTYPES):
        # A mark makes the partitioner save the operands, even if backward has no use for them.
        if in_backward(gather) or "recompute" in gather.meta or not is_read_by_backward(gather):
            continue
        is_repeated = is_expanding(gather) and all(
            is_pointwise(user) or user in scatters or user.target is aten.sum.dim_IntList
            for user in readers(gather)
        )
        if is_repeated and not _meets_a_changing_input(gather):
            gather.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        _protect_operands(gather, copies)
    for base in (viewed(scatter.args[0]) for scatter in scatters):
        if base.target is aten.full.default:
            base.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def recompute_weights(softmaxes: Sequence[EdgeSoftmax]) -> None:
    """Where each channel has a softmax, its weights are as large as the messages."""
    for softmax in softmaxes:
        top = softmax.top
        is_wide = size_hint(top.column_count) * top.output.dtype.itemsize > SECTOR_BYTES
        if softmax.widest is not top or not is_wide:
            continue
        for node in filter(is_pointwise, fused_operands(softmax.nodes)):
            # A gather's own operands are looked after by `recompute_gathers`.
            sources = fused_operands([node])
            is_gathered = any(source.target in GATHERS for source in sources)
            if is_gathered and is_read_by_backward(node) and not any(map(_may_change, sources)):
                node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def recompute_states(summed: SummedScans) -> None:
    """Saves a scan's small operands and its sums, and nothing as large as its states."""
    states = numel_hint(summed.sizes.values())

    def is_large(node: Node) -> bool:
        return fuses(node) and numel_hint(value(node).shape) >= states

    inputs = reached(filter(is_large, summed.inputs), lambda n: filter(is_large, n.all_input_nodes))
    repeated = [node for node in (*inputs, *summed.derived) if not in_backward(node)]
    for node in repeated:
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    copies: dict[Node, Node] = {}
    for node in sorted(repeated):
        _protect_operands(node, copies, skipped=repeated)
    for end in summed.ends:
        end.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _protect_operands(gather: Node, copies: dict[Node, Node], skipped: Sequence[Node] = ()) -> None:
    """Eager saves the rows, so the caller may change the table or the index before backward.

    An operand that was computed is then saved, and one that is an input is copied.
    """
    for operand in (node for node in gather.all_input_nodes if node not in skipped):
        sources = reached([operand], lambda node: node.all_input_nodes if is_lazy(node) else ())
        if not any(map(_may_change, sources)):
            continue
        maker = operand
        while is_alias(maker):
            maker = maker.args[0]
        if maker.op != "placeholder":
            maker.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        elif "recompute" in gather.meta:
            gather.replace_input_with(operand, _saved_copy(operand, gather, copies))
        else:
            gather.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            return


def _meets_a_changing_input(gather: Node) -> bool:
    """Whether backward reads the rows combined with an input that eager does not save.

    If the rows cost nothing to keep, the partitioner would save that input in place of the result.
    """
    derived = reached(filter(fuses, gather.users), lambda node: filter(fuses, node.users))
    wanted = (node for node in derived if not in_backward(node) and is_read_by_backward(node))
    return any(map(_may_change, fused_operands(wanted)))


def _may_change(node: Node) -> bool:
    """Whether it is an input that eager does not save. Autograd rejects changes to the others."""
    is_input = node.op == "placeholder" and isinstance(node.meta.get("val"), torch.Tensor)
    return is_input and not any(map(in_backward, readers(node)))


def _saved_copy(node: Node, gather: Node, copies: dict[Node, Node]) -> Node:
    """The copy is made below any expansion, so that it stays small."""
    if node not in copies:
        if node.target in _WIDENING_VIEWS:
            source = _saved_copy(node.args[0], gather, copies)
            copies[node] = call(node.next, gather, node.target, source, *node.args[1:])
        else:
            place = max(node, *node.graph.find_nodes(op="placeholder")).next
            copies[node] = call(place, gather, aten.clone.default, node)
            copies[node].meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return copies[node]
