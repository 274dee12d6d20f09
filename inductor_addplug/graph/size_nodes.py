"""Symbolic sizes, as nodes that a call can take."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .nodes import value

aten = torch.ops.aten


def as_arguments(sizes: Sequence[Any], last: Node, doomed: Collection[Node]) -> list[Any]:
    """New nodes follow `last`, and read only earlier ones that are not `doomed`."""
    exprs = [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]
    symbolic = [expr for expr in dict.fromkeys(exprs) if getattr(expr, "free_symbols", ())]
    if not symbolic:
        return list(map(int, exprs))
    graph, following = last.graph, last.next
    earlier = itertools.takewhile(lambda node: node is not following, graph.nodes)
    usable = [node for node in earlier if node not in doomed]
    with graph.inserting_before(following):
        tracer = GraphAppendingTracer(graph)

        def node_of(expr: Any) -> Node:
            """An exported graph may have a size such as `2 * s`, and no node for `s` itself."""
            if found := _find(expr, usable):
                return found
            if expr.is_Symbol:
                raise LookupError(f"no node of the graph gives the size {expr}")
            known = {symbol: Proxy(node_of(symbol), tracer) for symbol in expr.free_symbols}
            return sympy_interp(PythonReferenceAnalysis, known, expr).node

        built = {expr: node_of(expr) for expr in symbolic}
    while (last := last.next) is not following:
        last.meta["val"] = last.target(*map_arg(last.args, value))
    return [built[expr] if expr in built else int(expr) for expr in exprs]


def _find(expr: Any, usable: Sequence[Node]) -> Node | None:
    def is_it(size: Any) -> bool:
        return isinstance(size, torch.SymInt) and size.node.expr == expr

    for node in usable:
        if is_it(fake := node.meta.get("val")):
            return node
        if isinstance(fake, torch.Tensor):
            for op, sizes in (
                (aten.sym_size.int, fake.shape),
                (aten.sym_stride.int, fake.stride()),
            ):
                for dim, size in enumerate(sizes):
                    if is_it(size):
                        return node.graph.call_function(op, (node, dim))
    return None
