"""Scatters that update an input through a reshape of it, as `pool.view(-1).index_add_` does.

Inductor overwrites no view of an input, so it would copy the whole input out and back in.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch._inductor import lowering
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node

from ..graph import building
from ..graph.nodes import GATHERS, context_of, is_pointwise, value
from ..graph.shapes import same_sizes
from ..inductor.retarget import obstacle, retarget

aten = torch.ops.aten


def write_back_into_reshapes(graph: Graph, scatters: Collection[Node]) -> None:
    """The reshape then stands for the input, and the usual rules say if it may be overwritten."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        new = copy.args[1]
        if new.target is not aten.reshape.default or new.args[0] not in scatters:
            continue
        last = first = new.args[0]
        while first.args[0] in scatters:
            first = first.args[0]
        view = first.args[0]
        is_alike = same_sizes(value(view).shape, value(last).shape)
        if is_alike and context_of(view) == context_of(last) and _is_private(view, first, copy):
            copy.args = view, last
            building.erase_unused({new})
            _hide_alias(view)
            building.evaluate(copy)


def _is_private(view: Node, scatter: Node, copy: Node) -> bool:
    """Whether it reshapes the input, and nothing else could keep or overwrite that memory."""
    given = copy.args[0]
    if view.target is not aten.reshape.default or view.args[0] is not given or obstacle(view):
        return False
    others = {user for user in given.users if user.target is not aten.sym_size.int} - {view, copy}
    only_read = all(
        user is scatter or is_pointwise(user) or user.target in (*GATHERS, aten.sym_size.int)
        for user in view.users
    )
    return is_contiguous_or_false(value(given)) and only_read and not others and not copy.users


def _hide_alias(view: Node) -> None:
    arguments, view.target = view.args, _reshaped
    building.evaluate(view)
    retarget(view, lambda lowered: lowering.view(*lowered(arguments)))


def _reshaped(tensor: torch.Tensor, shape: Any) -> torch.Tensor:
    """The fake result has memory of its own. The lowering gives a view."""
    return tensor.reshape(shape).clone()
