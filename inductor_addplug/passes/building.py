"""Adding nodes to a graph whose nodes all carry fake values."""

from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg

from ..nodes import value

_PROVENANCE = ("stack_trace", "original_aten", "from_node", "source_fn_stack", "nn_module_stack")


def call(place: Node, like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node just before `place`, which reports attribute to the same line as `like`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, args, kwargs)
    node.meta = {key: like.meta[key] for key in _PROVENANCE if key in like.meta}
    with V.fake_mode, enable_python_dispatcher():
        node.meta["val"] = op(*map_arg(args, value), **map_arg(kwargs, value))
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
