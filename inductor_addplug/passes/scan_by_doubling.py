"""An `associative_scan` as pointwise passes, for a back end that has no kernel for it."""

from typing import Any

import torch
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg

from .. import library
from ..graph import building
from ..graph.nodes import value
from ..graph.shapes import laid_out_like
from ..monoids import State
from ..sites.scan import function_of
from .closures import drop_shapes


def spell_out_by_doubling(node: Node) -> None:
    drop_shapes(node)
    function, (xs, sizes) = function_of(node), node.args[1:]

    def by_doubling(*given: Any) -> list[torch.Tensor]:
        def join(earlier: State, later: State) -> State:
            joined = function(*earlier, *later, *given[len(xs) :])
            return list(map(torch.Tensor.expand_as, joined, later))

        results = library.scan_by_doubling(join, [x.clone() for x in given[: len(xs)]], 0)
        return list(map(laid_out_like, results, value(node)))

    with V.fake_mode:
        traced = fwd_only(by_doubling, map_arg([*xs, *sizes], value)).graph
    given = dict(zip(traced.find_nodes(op="placeholder"), [*xs, *sizes], strict=True))
    for inner in traced.nodes:
        building.inherit_marks(inner, node)
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(traced, given)
    for user in list(node.users):
        building.replace(user, results[user.args[1]])
    node.graph.erase_node(node)
