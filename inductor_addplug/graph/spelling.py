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

    The function must give the node's dtypes and strides. A result that nothing reads may be None.
    """
    sources = [operand for operand in operands if isinstance(operand, Node)]
    traced = _trace(function, operands, sources)
    (results,) = traced.output_node().args
    if isinstance(results, Node):
        wanted = {node: results}
    else:
        wanted = {user: results[user.args[1]] for user in node.users if user.users}
    needed = set(reached(wanted.values(), lambda step: step.all_input_nodes))
    owners = set(map(viewed, wanted.values()))
    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    made = []
    for step in (step for step in traced.nodes if step in needed and step not in copies):
        call = step.target, *map_arg((step.args, step.kwargs), copies.__getitem__)
        if step not in owners and (twin := _earlier_twin(node, value(step), *call)):
            copies[step] = twin
            continue
        with node.graph.inserting_before(node):
            made.append(copies.setdefault(step, node.graph.call_function(*call)))
        building.inherit_marks(made[-1], node)
        made[-1].meta["val"] = value(step)
    for old, result in wanted.items():
        building.replace(old, copies[result])
    if not node._erased:
        for unread in [*node.users, node]:
            node.graph.erase_node(unread)
    return made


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
