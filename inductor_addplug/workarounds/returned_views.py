"""Views of an updated input that a compiled function returns.

If such a view depends on a dynamic size, AOTAutograd rebuilds it from the input and from the
strides and offset of the graph's output. But that output views the new value, which may lie
otherwise in memory. Stock is right only where it happens to compute that value in place.
"""

from collections.abc import Callable, Iterator

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, Node

from ..graph.building import call, erase_unused
from ..graph.nodes import is_alias, value
from ..graph.shapes import same_sizes
from . import faults


def outputs_that_view_inputs() -> dict[PlainAOTOutput, int]:
    """Each has its input's number. The graph's code does not show this, so the cache key does."""
    context = torch._guards.TracingContext.try_get()
    infos = context.fw_metadata.output_info if context and context.fw_metadata else ()
    return {
        PlainAOTOutput(number): info.base_idx
        for number, info in enumerate(infos)
        if info.output_type is OutputType.alias_of_input
    }


def view_the_inputs(graph: Graph, is_ours: Callable[[Node], bool]) -> None:
    """Takes each such view anew from its input, if that is on a device of ours."""
    if not faults.RETURNED_VIEWS.is_present:
        return
    output, views = graph.output_node(), outputs_that_view_inputs()
    inputs = {new: old for old, new in _updates(graph) if is_ours(old) and _moves(old, new)}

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


def _updates(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Inputs with their new values. One that needs a gradient is written back after the call."""
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        yield copy.args[:2]
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    output = graph.output_node()
    for new, description in zip(output.args[0], output.meta.get("desc", ()), strict=False):
        if isinstance(description, InputMutationAOTOutput) and description.mutated_input in inputs:
            yield inputs[description.mutated_input], new


def _moves(old: Node, new: Node) -> bool:
    return not same_sizes(*((*t.stride(), t.storage_offset()) for t in (value(old), value(new))))
