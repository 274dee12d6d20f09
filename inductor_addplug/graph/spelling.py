"""Replacing one node by the trace of a function that is written in torch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from . import building
from .nodes import context_of, reached, value, viewed


def spell_out(node: Node, function: Callable[..., Any], *operands: Any) -> list[Node]:
    """Replaces the node by `function(*operands)`, and returns the new nodes.

    The function must give the node's dtypes and strides.
    """
    earlier = set(node.graph.nodes)
    results = call_traced(node, function, *operands)
    if isinstance(results, Node):
        building.replace(node, results)
    else:
        for user in list(node.users):
            building.replace(user, results[user.args[1]])
        node.graph.erase_node(node)
        building.erase_unused(set(results))
    return [made for made in node.graph.nodes if made not in earlier]


def call_traced(place: Node, function: Callable[..., Any], *operands: Any) -> Any:
    """New nodes just before `place`, and with its marks. Returns those of the results."""
    sources = [operand for operand in operands if isinstance(operand, Node)]
    traced = _trace(function, operands, sources)
    (results,) = traced.output_node().args
    needed = set(reached(tree_leaves(results), lambda step: step.all_input_nodes))
    owners = set(map(viewed, tree_leaves(results)))
    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    for step in (step for step in traced.nodes if step in needed and step not in copies):
        call = step.target, *map_arg((step.args, step.kwargs), copies.__getitem__)
        if step not in owners and (twin := _earlier_twin(place, value(step), *call)):
            copies[step] = twin
            continue
        with place.graph.inserting_before(place):
            copies[step] = place.graph.call_function(*call)
        building.inherit_marks(copies[step], place)
        copies[step].meta["val"] = value(step)
    return map_arg(results, copies.__getitem__)


def _trace(function: Callable[..., Any], operands: Any, sources: list[Node]) -> Graph:
    def of_sources(*fakes: Any) -> Any:
        given = iter(fakes)
        return function(*(next(given) if isinstance(one, Node) else one for one in operands))

    with V.fake_mode, enable_python_dispatcher(), torch.no_grad():
        return make_fx(of_sources, select_decomp_table())(*map(value, sources)).graph


def _earlier_twin(place: Node, fake: Any, op: Any, args: Any, kwargs: Any) -> Node | None:
    """Calls that derive the same index from the same tensor then share it, and so its sort."""
    if not isinstance(fake, torch.Tensor) or fake.is_floating_point():
        return None
    sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Node)]
    for other in sources[0].users if sources else place.graph.nodes:
        is_same = (other.target, other.args, other.kwargs) == (op, args, kwargs)
        if is_same and other < place and context_of(other) == context_of(place):
            return other
    return None
