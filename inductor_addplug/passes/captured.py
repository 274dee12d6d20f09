"""Corrections to the graph that Dynamo captured, made before autograd traces it."""

import operator
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from .. import library
from ..graph.building import inherit_marks
from ..hardware.targets import target_of
from ..report import Refusal
from ..settings import Settings

_SCALED = ("add", "sub", "subtract", "rsub", "index_add")
# Torch accepts NumPy's names for its arguments.
_SYNONYMS = {
    "axis": "dim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "self": "input",
    "x2": "other",
}


def correct(module: GraphModule, settings: Settings, forward_mode: bool = False) -> None:
    forward_mode |= forward_ad._current_level >= 0
    for node in list(module.graph.nodes):
        body = getattr(module, node.target, None) if node.op == "get_attr" else None
        forward_mode |= node.target is torch._C._enter_dual_level
        if isinstance(body, GraphModule):
            correct(body, settings, forward_mode)  # of a checkpoint, a branch or a loop
        elif _name(node).removesuffix("_") in _SCALED and "add" not in settings.disable:
            _fold_changing_alpha(node)
        elif _name(node) == "cumprod" and "scan" not in settings.disable and not forward_mode:
            _differentiate_by_scan(node, settings)
    module.recompile()


def _name(node: Node) -> str:
    """Of a tensor method, or of an operator in `torch` or `torch.ops.aten`."""
    if node.op == "call_method":
        return str(node.target)
    target = getattr(node.target, "overloadpacket", node.target)
    name = getattr(target, "__name__", "")
    homes = torch, torch.Tensor, torch.ops.aten
    return name if name and any(getattr(home, name, None) is target for home in homes) else ""


def _bind(node: Node, *positional: str) -> dict[str, Any] | None:
    """The arguments by their usual names, or None if they do not fit these positions."""
    given = dict(zip(positional, node.args, strict=False))
    given |= {_SYNONYMS.get(name, name): argument for name, argument in node.kwargs.items()}
    fits = len(node.args) <= len(positional) and given.keys() >= set(positional)
    return given if fits else None


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _fold_changing_alpha(node: Node) -> None:
    """Torch 2.11 bakes in, or drops, `alpha` when a Python float varies between calls.

    When an integer varies, it adds bools as integers.
    """
    name = _name(node).removesuffix("_")
    positional = ("input", "dim", "index", "source") if name == "index_add" else ("input", "other")
    scaled = "input" if name == "rsub" else positional[-1]
    # The second form is deprecated, but still accepted.
    given = _bind(node, *positional) or _bind(node, "input", "alpha", "other")
    result = _example(node)
    if given is None or "alpha" not in given or not isinstance(result, torch.Tensor):
        return
    is_bool = result.dtype == torch.bool and name in ("add", "index_add")
    varying = torch.SymInt if is_bool else torch.SymFloat
    varies = any(isinstance(_example(operand), varying) for operand in given.values())
    if not varies or not (is_bool or result.is_floating_point() or result.is_complex()):
        return
    operand = given[scaled]
    is_other_type = getattr(_example(operand), "dtype", result.dtype) != result.dtype
    if is_other_type and name == "index_add":
        return  # That is an error, which a cast would hide.
    with node.graph.inserting_before(node):
        if is_other_type:
            operand = node.graph.call_method("to", (operand, result.dtype))
            inherit_marks(operand, node)
        given[scaled] = node.graph.call_function(operator.mul, (operand, given.pop("alpha")))
        inherit_marks(given[scaled], node)
        if is_bool:
            given[scaled] = node.graph.call_function(operator.ne, (given[scaled], 0))
            inherit_marks(given[scaled], node)
    node.args, node.kwargs = tuple(given.pop(name) for name in positional), given


def _differentiate_by_scan(node: Node, settings: Settings) -> None:
    """Torch 2.11 traces the gradient of `cumprod` as one more `cumprod` for every step.

    Ours has derivatives of any order, but none in forward mode or under `torch.func`.
    """
    given, result = _bind(node, "input", "dim"), _example(node)
    if given is None or "out" in given or not isinstance(result, torch.Tensor):
        return
    if not result.requires_grad or is_functorch_wrapped_tensor(result):
        return
    is_ours = not isinstance(target_of(result.device, settings), Refusal)
    if is_ours and result.is_floating_point() and result.ndim and type(result) is FakeTensor:
        node.op, node.target, node.kwargs = "call_function", library.cumprod, {}
        node.args = given["input"], given["dim"], result.dtype
