"""Adding nodes to a graph whose nodes all carry fake values."""

from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg

from .nodes import has_gaps, is_alias, is_layout_read, reached, reads_layout, value
from .shapes import memory_order

# These marks describe one node's own value. A new node inherits all others: its place in the
# source, its stream, and its side of the partition.
_OWN_MARKS = {
    *("val", "tensor_meta", "example_value", "unbacked_bindings", "eager_input_vals"),
    *("inductor_realize_to_strides", "addplug"),
}


def call(place: Node, like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node just before `place`, with the marks of `like`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, args, kwargs)
    inherit_marks(node, like)
    evaluate(node)
    return node


def evaluate(node: Node) -> None:
    """Gives the node the fake value that follows from its arguments."""
    with V.fake_mode, enable_python_dispatcher():
        node.meta["val"] = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))


def inherit_marks(node: Node, like: Node) -> None:
    node.meta |= {key: mark for key, mark in like.meta.items() if key not in _OWN_MARKS}


def replace(old: Node, new: Node) -> None:
    _store_if_layout_is_read(old, new)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def overwrite(old: Node, new: Node) -> None:
    """Moves the unused call `new` into `old`, so that the sites which name `old` stay valid."""
    _store_if_layout_is_read(old, new)
    old.target, old.args, old.kwargs, old.meta = new.target, new.args, new.kwargs, new.meta
    new.graph.erase_node(new)


def _store_if_layout_is_read(old: Node, new: Node) -> None:
    if is_layout_read(old):
        # If `new` stayed lazy, Inductor would give `as_strided` a compact copy of the view.
        new.meta["inductor_realize_to_strides"] = True


def can_replace(old: Node, new: Node) -> bool:
    """Whether nothing could tell `old` from `new`, a dense tensor with the same values."""
    if memory_order(value(old)) != memory_order(value(new)):
        return False  # Every later result would follow the new order.

    def shows_strides(node: Node) -> bool:
        return is_alias(node) or has_gaps(node)

    # The strides of these nodes, or the memory round them, would change.
    changed = reached(filter(shows_strides, [old]), lambda node: filter(shows_strides, node.users))
    users = (user for node in changed for user in node.users)
    return not any(user.op == "output" or reads_layout(user) for user in users)


def erase_unused(pending: set[Node]) -> list[Node]:
    """Erases these nodes, and those that only they needed."""
    erased = []
    while pending:
        pending.remove(node := max(pending))
        if not node.users and node.op != "placeholder" and not node.is_impure():
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
            erased.append(node)
    return erased[::-1]
