"""Eager refuses to update an expanded tensor. Tracing misses that if the graph expands it."""

import operator

from torch.fx import Node

from ..graph.captured import example, is_plain, name_of
from ..graph.shapes import is_expanded

_SCATTERS = "index_add_", "index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_"


def family_of_update(node: Node) -> str | None:
    if node.target is operator.iadd or name_of(node) == "add_":
        return "add"
    return "scatter" if name_of(node) in _SCATTERS else None


def refuse_expanded_target(update: Node) -> None:
    target = example(update)
    # The traced stride of a new tensor may be a false 0, so only a view of a dense one is trusted.
    is_view = is_plain(target) and target._base is not None
    if is_view and is_expanded(target) and not is_expanded(target._base):
        raise RuntimeError(
            f"{name_of(update) or '+='}: more than one element of the target refers to a single "
            "memory location, as after `expand`; clone it first"
        )
