"""An output that is a view keeps its strides, whichever view of its base is lowered first.

Stock pads the rows of a stored tensor unless the node that is being lowered is marked. It marks
the output and its base, but not the base's other views, and lowering one of those fixes the
layout. Our lowerings change which tensors are stored, and so lead stock to this fault.
"""

from torch._inductor.virtualized import V

from ..graph.nodes import aliases, is_alias, reached
from . import faults


def keep_outputs_unpadded() -> None:
    """Call it while lowering. Stock would spread an earlier mark to all that precedes the node."""
    if not faults.PADDED_OUTPUT.is_present:
        return
    for output in filter(is_alias, V.graph.user_visible_output_strides):
        *_, base = reached([output], lambda node: node.all_input_nodes[:1] * is_alias(node))
        for view in aliases(base):
            view.meta["dislike_padding"] = True
