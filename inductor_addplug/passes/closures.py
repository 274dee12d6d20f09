"""The combine function of an `associative_scan`, and the outside values that it closes over."""

import copy

import torch
from torch.fx import GraphModule, Node, map_arg

from ..graph.building import call, erase_unused
from ..sites.scan import closure_of, function_of

aten = torch.ops.aten


def drop_shapes(scan: Node) -> None:
    """Frees the function of the shape of one step, with which it was traced."""
    _copy_function(scan)
    function = function_of(scan)
    for node in list(function.graph.nodes):
        if node.target is aten.full.default:
            node.update_arg(0, [])
        elif node.target is aten.expand.default:
            node.replace_all_uses_with(node.args[0])
            function.graph.erase_node(node)
    function.graph.eliminate_dead_code()
    function.recompile()


def simplify_function(scan: Node) -> None:
    """Makes the function one of scalars: two states, and then the values in `used_closure`."""
    drop_shapes(scan)
    function, closure = function_of(scan), closure_of(scan)
    graph = function.graph
    # What follows from outside values alone, a view for example, is computed outside.
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        if node.op == "call_function" and sources and closure.keys() >= set(sources):
            args, kwargs = map_arg((node.args, node.kwargs), closure.__getitem__)
            with graph.inserting_after(max(closure)):
                lifted = graph.placeholder(f"outside_{len(closure)}")
            lifted.meta["val"] = node.meta["val"]
            closure[lifted] = call(scan, scan, node.target, *args, **kwargs)
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
    for unused in [inner for inner in closure if not inner.users]:
        del closure[unused]
        graph.erase_node(unused)
    scan.update_arg(2, tuple(closure.values()))
    function.recompile()


def _copy_function(scan: Node) -> None:
    """A scan that backward repeats shares its function with the one in forward."""
    old, function, name = scan.args[0], function_of(scan), f"{scan.name}_function"
    setattr(scan.graph.owning_module, name, GraphModule(function, copy.deepcopy(function.graph)))
    with scan.graph.inserting_before(scan):
        scan.update_arg(0, scan.graph.get_attr(name))
    erase_unused({old})
