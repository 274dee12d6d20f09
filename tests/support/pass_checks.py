"""Checks round each of our graph passes: nothing that can be observed may change."""

import contextlib
import functools
from itertools import zip_longest
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from inductor_addplug import hooks
from inductor_addplug.workarounds.returned_views import outputs_that_view_inputs

PASSES = ("plan_backward", "claim_early", "claim")
MARK = "checked"


@contextlib.contextmanager
def checked_passes():
    wrapped = {name: functools.partial(_checked, getattr(hooks, name)) for name in PASSES}
    with patch.multiple(hooks, **wrapped):
        yield


def _checked(run, graph, *args, **kwargs):
    for node in graph.nodes:
        node.meta["custom"] = {**node.meta.get("custom", {}), MARK: True}
    inputs = {node: node.all_input_nodes for node in graph.nodes}
    outputs = [_layout(_value(node)) for node in _outputs(graph)]
    run(graph, *args, **kwargs)

    @functools.cache
    def retraced(node):
        """The node's fake value, worked out anew if an operand has changed."""
        sources = node.all_input_nodes
        is_same = sources == inputs.get(node, sources) and all(
            retraced(source) is _value(source) for source in sources
        )
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        # Tracing a masked read again would leave a new size that no node defines.
        is_masked = node.target is torch.ops.aten.index.Tensor and free_unbacked_symbols(
            _value(node)
        )
        if is_same or not is_operator or is_masked or "unbacked_bindings" in node.meta:
            return _value(node)
        with V.fake_mode, enable_python_dispatcher():
            fake = node.target(*map_arg(node.args, retraced), **map_arg(node.kwargs, retraced))
        return _value(node) if _layout(fake) == _layout(_value(node)) else fake

    for node in graph.nodes:
        is_tensor_op = node.op == "call_function" and _layout(_value(node))
        assert not is_tensor_op or MARK in node.meta.get("custom", ()), f"{node} lost its marks"
        is_view = getattr(node.target, "is_view", False)
        if is_tensor_op and (not is_view or node.target is torch.ops.aten.as_strided.default):
            subject = node.args[0] if is_view else node
            was = inputs.get(node, [subject])[0] if is_view else node
            assert _layout(retraced(subject)) == _layout(_value(was)), f"{node} changed its layout"
    now = _outputs(graph)
    assert outputs == [_layout(retraced(node)) if isinstance(node, Node) else [] for node in now]


def _outputs(graph):
    """A view of an input is left out, since the plugin corrects the layout that was traced."""
    output, views = graph.output_node(), outputs_that_view_inputs()
    pairs = zip_longest(tree_leaves(output.args), output.meta.get("desc", ()))
    return [node for node, description in pairs if description not in views]


def _value(node):
    return node.meta.get("val") if isinstance(node, Node) else None


def _layout(fake):
    def describe(tensor):
        sizes, strides = (list(map(_hint, numbers)) for numbers in (tensor.shape, tensor.stride()))
        long = [stride for size, stride in zip(sizes, strides, strict=True) if size != 1]
        return tensor.dtype, sizes, long if all(sizes) else None

    return [describe(leaf) for leaf in tree_leaves(fake) if isinstance(leaf, torch.Tensor)]


def _hint(size):
    return size if isinstance(size, int) else size.node.hint
