"""What backward computes again, and what it must not. These passes see the joint graph."""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.building import call, evaluate
from ..graph.nodes import (
    GATHERS,
    aliases,
    fuses,
    has_true_strides,
    in_backward,
    is_alias,
    is_pointwise,
    reached,
    readers,
    value,
    viewed,
)
from ..graph.shapes import numel_hint

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
_WIDENING_VIEWS = (aten.expand.default, aten.unsqueeze.default, aten.view.default)


def recompute_gathers(scatters: Sequence[Node]) -> None:
    """Saves tables and indices in place of the rows that were gathered, and saves no zeros."""
    copies: dict[Node, Node] = {}
    for gather in fused_gathers(scatters):
        if in_backward(gather) or "recompute" in gather.meta:
            continue
        is_repeated = is_expanding(gather) and all(
            is_pointwise(user) or user in scatters or user.target is aten.sum.dim_IntList
            for user in readers(gather)
        )
        if is_repeated:
            gather.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        if _is_read_by_backward(gather):
            _protect_operands(gather, copies)
    for base in (viewed(scatter.args[0]) for scatter in scatters):
        if base.target is aten.full.default:
            base.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def save_with_true_strides(scatters: Sequence[Node]) -> None:
    """Stock would save an operand with the strides of its fake tensor, and so lose elements."""
    for node in _fused_operands(scatters):
        if _has_false_strides(node) and not is_alias(node) and _is_read_by_backward(node):
            dense = call(node.next, node, aten.clone.default, node)
            dense.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            for user in [user for user in node.users if user is not dense and user.op != "output"]:
                user.replace_input_with(node, dense)
            for view in aliases(dense)[1:]:
                evaluate(view)


def save_before_overwriting(graph: Graph) -> None:
    """Stock recomputes from an input that the forward has since overwritten."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        for reader in readers(copy.args[0]):
            if reader is not copy and reader.meta.get("partitioner_tag") == "is_forward":
                reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def fused_gathers(scatters: Iterable[Node]) -> list[Node]:
    """The gathers by integer indices that Inductor would compute inside these scatters."""
    return [
        node
        for node in _fused_operands(scatters)
        if node.target in GATHERS
        and not any(value(index).dtype in _MASKS for index in node.all_input_nodes[1:])
    ]


def _fused_operands(scatters: Iterable[Node]) -> list[Node]:
    operands = (source for node in scatters for source in node.all_input_nodes)
    return reached(operands, lambda node: node.all_input_nodes if _is_transparent(node) else ())


def _has_false_strides(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and not has_true_strides(node)


def is_expanding(gather: Node) -> bool:
    """Whether it reads each element of its table at least twice on average."""
    return _elements(gather) >= 2 * _elements(gather.args[0])


def _elements(node: Node) -> int:
    return numel_hint(value(node).shape)


def _is_read_by_backward(start: Node) -> bool:
    derived = reached(start.users, lambda node: node.users if _is_lazy(node) else ())
    return any(map(in_backward, derived))


def _is_lazy(node: Node) -> bool:
    return _is_transparent(node) or node.target in GATHERS


def _is_transparent(node: Node) -> bool:
    return fuses(node) or is_alias(node)


def _protect_operands(gather: Node, copies: dict[Node, Node]) -> None:
    """Eager saves the rows, so the caller may change the table or the index before backward.

    An operand that was computed is then saved, and one that is an input is copied.
    """
    for operand in gather.all_input_nodes:
        sources = reached([operand], lambda node: node.all_input_nodes if _is_lazy(node) else ())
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
