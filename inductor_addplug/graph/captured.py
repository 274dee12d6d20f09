"""Reading the graph that Dynamo captured, whose calls are spelled as the user wrote them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

# Torch accepts NumPy's names for its arguments.
_SYNONYMS = {
    "axis": "dim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "self": "input",
    "x2": "other",
}


def tensor_calls(module: GraphModule, forward_mode: bool = False) -> Iterator[tuple[Node, bool]]:
    """Each call that returns tensors, and whether forward-mode differentiation may see it.

    The caller may change the calls, since each module is compiled anew after its last.
    """
    forward_mode |= forward_ad._current_level >= 0
    for node in list(module.graph.nodes):
        body = getattr(module, node.target, None) if node.op == "get_attr" else None
        # Torch's releases have several functions of this name.
        forward_mode |= getattr(node.target, "__name__", "") == "_enter_dual_level"
        if isinstance(body, GraphModule):  # It is that of a checkpoint, a branch or a loop.
            yield from tensor_calls(body, forward_mode)
        elif node.op.startswith("call_") and isinstance(first_result(node), torch.Tensor):
            yield node, forward_mode
    module.recompile()


def name_of(node: Node) -> str:
    """The name of a tensor method, or of an operator in `torch` or `torch.ops.aten`."""
    if node.op == "call_method":
        return str(node.target)
    target = getattr(node.target, "overloadpacket", node.target)
    name = getattr(target, "__name__", "")
    homes = torch, torch.Tensor, torch.ops.aten
    return name if name and any(getattr(home, name, None) is target for home in homes) else ""


def bind(node: Node, *positional: str) -> dict[str, Any] | None:
    """The arguments by their usual names, or None if they do not fit these positions."""
    given = dict(zip(positional, node.args, strict=False))
    given |= {_SYNONYMS.get(name, name): argument for name, argument in node.kwargs.items()}
    fits = len(node.args) <= len(positional) and given.keys() >= set(positional)
    return given if fits else None


def example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def first_result(node: Node) -> Any:
    result = example(node)
    return result[0] if isinstance(result, tuple | list) and result else result


def is_plain(tensor: Any) -> bool:
    """Whether an example is neither a subclass nor under a transform of `torch.func`."""
    return type(tensor) is FakeTensor and not is_functorch_wrapped_tensor(tensor)


def call_like(like: Node, function: Any, *args: Any, **kwargs: Any) -> Node:
    """A new call at the graph's point of insertion, with the marks of `like` but no example."""
    node = like.graph.call_function(function, args, kwargs)
    own = "example_value", "unbacked_bindings"
    node.meta = {key: mark for key, mark in like.meta.items() if key not in own}
    return node
