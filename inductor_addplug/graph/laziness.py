"""Which nodes Inductor would compute inside others, and never store."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from .nodes import GATHERS, ancestors, fuses, in_backward, is_alias, reached, uniform_value, value
from .shapes import numel_hint

_MASKS = (torch.bool, torch.uint8)


def fused_gathers(scatters: Iterable[Node]) -> list[Node]:
    """The gathers by integer indices that Inductor would compute inside these scatters."""
    return [
        node
        for node in fused_operands(scatters)
        if node.target in GATHERS
        and not any(value(index).dtype in _MASKS for index in node.all_input_nodes[1:])
    ]


def fused_operands(scatters: Iterable[Node]) -> list[Node]:
    operands = (source for node in scatters for source in node.all_input_nodes)
    return reached(operands, lambda node: node.all_input_nodes if _is_transparent(node) else ())


def table_gathers(node: Node) -> list[Node]:
    """The gathers from which the node is computed, or none if it reads another tensor as large."""
    return [] if stored_operands(node) else _large_sources(node)


def stored_operands(node: Node) -> list[Node]:
    """The stored tensors that the node is computed from, and that are as large as it is."""
    return [source for source in _large_sources(node) if source.target not in GATHERS]


def is_beside_reduction(node: Node, source: Node) -> bool:
    """Whether a reduction that need not wait for the node reads a stored operand of its source."""

    def users(one: Node) -> Iterable[Node]:
        return (user for user in one.users if fuses(user) and _elements(user) == _elements(source))

    return any(
        torch.Tag.reduction in getattr(user.target, "tags", ()) and node not in ancestors(user)
        for one in reached(stored_operands(source), users)
        for user in one.users
    )


def _large_sources(node: Node) -> list[Node]:
    def is_large(source: Node) -> bool:
        is_tensor = torch.is_tensor(source.meta.get("val"))
        return is_tensor and _elements(source) >= _elements(node) and uniform_value(source) is None

    def operands(user: Node) -> Iterable[Node]:
        return filter(is_large, user.all_input_nodes if fuses(user) else ())

    return [one for one in reached(filter(is_large, [node]), operands) if not fuses(one)]


def is_expanding(gather: Node) -> bool:
    """Whether it reads each element of its table at least twice on average."""
    return _elements(gather) >= 2 * _elements(gather.args[0])


def _elements(node: Node) -> int:
    return numel_hint(value(node).shape)


def is_read_by_backward(start: Node) -> bool:
    derived = reached(start.users, lambda node: node.users if is_lazy(node) else ())
    return any(map(in_backward, derived))


def is_lazy(node: Node) -> bool:
    return _is_transparent(node) or node.target in GATHERS


def _is_transparent(node: Node) -> bool:
    return fuses(node) or is_alias(node)
