"""An `alpha` that stock gets wrong, as a multiplication in the graph that Dynamo captured.

Stock bakes in, or drops, `alpha` when a Python float varies between calls. Given any `alpha`, it
adds bools as integers.
"""

import operator

import torch
from torch.fx import Node

from ..graph.building import inherit_marks
from ..graph.captured import bind, example, name_of
from . import faults

_SCALED = ("add", "sub", "subtract", "rsub", "index_add")


def fold_alpha(node: Node) -> None:
    name = name_of(node).removesuffix("_")
    if name not in _SCALED:
        return
    positional = ("input", "dim", "index", "source") if name == "index_add" else ("input", "other")
    scaled = "input" if name == "rsub" else positional[-1]
    # The second form is deprecated, but still accepted.
    given = bind(node, *positional) or bind(node, "input", "alpha", "other")
    result = example(node)
    if given is None or "alpha" not in given:
        return
    is_bool = result.dtype == torch.bool and name in ("add", "index_add")
    if not (faults.BOOL_ALPHA if is_bool else faults.STALE_ALPHA).is_present:
        return
    if is_bool:  # Eager rejects a float here, and a product would hide that.
        is_endangered = isinstance(example(given["alpha"]), int | torch.SymInt)
    else:
        varies = any(isinstance(example(operand), torch.SymFloat) for operand in given.values())
        is_endangered = varies and (result.is_floating_point() or result.is_complex())
    if not is_endangered:
        return
    operand = given[scaled]
    is_other_type = getattr(example(operand), "dtype", result.dtype) != result.dtype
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
