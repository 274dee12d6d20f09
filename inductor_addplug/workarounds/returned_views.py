"""Views of an updated input that a compiled function returns.

If such a view depends on a dynamic size, AOTAutograd rebuilds it from the input and from the
strides and offset of the graph's output. But that output views the new value, which may lie
otherwise in memory. Stock is right only where it happens to compute that value in place.
"""

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, Node

from ..graph.building import call, erase_unused
from ..graph.nodes import is_alias, value
from ..graph.shapes import same_sizes
from . import faults


def outputs_that_view_inputs() -> list[PlainAOTOutput]:
    """The graph's code does not show this, so it is part of the cache key."""
    context = torch._guards.TracingContext.try_get()
    infos = context.fw_metadata.output_info if context and context.fw_metadata else ()
    kinds = (info.output_type for info in infos)
    return [PlainAOTOutput(i) for i, kind in enumerate(kinds) if kind is OutputType.alias_of_input]


def view_the_inputs(graph: Graph, write_backs: list[Node]) -> None:
    """Takes each such view anew, from the input into which one of `write_backs` copies."""
    if not faults.RETURNED_VIEWS.is_present:
        return
    output, views = graph.output_node(), outputs_that_view_inputs()
    inputs = {copy.args[1]: copy.args[0] for copy in write_backs if _moves(copy)}

    def retaken(node: Node) -> Node | None:
        if node in inputs or not is_alias(node):
            return inputs.get(node)
        source = retaken(node.args[0])
        return source and call(output, node, node.target, source, *node.args[1:], **node.kwargs)

    results = list(output.args[0])
    for place, description in enumerate(output.meta.get("desc", ())):
        if description in views and (view := retaken(old := results[place])):
            results[place] = view
            output.args = (tuple(results),)
            output.meta["original_output_strides"][place] = value(view).stride()
            erase_unused({old})


def _moves(copy: Node) -> bool:
    old, new = ((*t.stride(), t.storage_offset()) for t in map(value, copy.args[:2]))
    return not same_sizes(old, new)
