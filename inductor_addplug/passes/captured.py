"""Corrections to the graph that Dynamo captured, made before autograd traces it."""

import operator
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.fx import GraphModule, Node

from .. import library
from ..report import Refusal
from ..settings import Settings
from ..target import target_of

_SCALED = ("add", "add_", "sub", "sub_", "subtract", "subtract_")


def correct(module: GraphModule, settings: Settings) -> None:
    for node in list(module.graph.nodes):
        body = getattr(module, node.target, None) if node.op == "get_attr" else None
        if isinstance(body, GraphModule):
            correct(body, settings)  # of a checkpoint, a branch or a loop
        elif _name(node) in _SCALED and "alpha" in node.kwargs and "add" not in settings.disable:
            _fold_changing_alpha(node)
        elif _name(node) == "cumprod" and "scan" not in settings.disable:
            _differentiate_by_scan(node, settings)
    module.recompile()


def _name(node: Node) -> str | None:
    """Of a tensor method, or of a function in `torch`."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return (
        name if node.op == "call_function" and getattr(torch, name, None) is node.target else None
    )


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _fold_changing_alpha(node: Node) -> None:
    """Torch 2.11 bakes in, or drops, `alpha` when a Python float varies between calls."""
    kwargs = dict(node.kwargs)
    alpha, other = kwargs.pop("alpha"), kwargs.get("other", node.args[-1] if node.args else None)
    result = _example(node)
    if not any(isinstance(_example(operand), torch.SymFloat) for operand in (alpha, other)):
        return
    if not isinstance(result, torch.Tensor) or not result.is_floating_point():
        return
    with node.graph.inserting_before(node):
        if isinstance(_example(other), torch.Tensor) and _example(other).dtype != result.dtype:
            other = node.graph.call_method("to", (other, result.dtype))
        scaled = node.graph.call_function(operator.mul, (other, alpha))
    if "other" in kwargs:
        node.kwargs = kwargs | {"other": scaled}
    else:
        node.args, node.kwargs = (*node.args[:-1], scaled), kwargs


def _differentiate_by_scan(node: Node, settings: Settings) -> None:
    """Torch 2.11 traces the gradient of `cumprod` as one more `cumprod` for every step."""
    given = dict(zip(("input", "dim"), node.args, strict=False)) | dict(node.kwargs)
    result = _example(node)
    if "out" in given or not isinstance(result, torch.Tensor) or not result.requires_grad:
        return
    if is_functorch_wrapped_tensor(result):  # `torch.func` cannot transform our gradient
        return
    is_ours = not isinstance(target_of(result.device, settings), Refusal)
    if is_ours and result.is_floating_point() and result.ndim:
        node.op, node.target, node.kwargs = "call_function", library.cumprod, {}
        node.args = given["input"], given["dim"], result.dtype
