"""Stock misindexes a flip that it fuses with a reshape of something that an operator stored."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph

from ..graph.nodes import ancestors
from . import faults


def store_before_flips(graph: Graph, operators: Collection[Any]) -> None:
    """Protects the flips that come after a call of one of these operators."""
    if not faults.FLIP_OF_RESHAPE.is_present:
        return
    for flip in graph.find_nodes(op="call_function", target=torch.ops.prims.rev.default):
        source = flip.args[0]
        if any(node.target in operators for node in ancestors(source)):
            source.meta["inductor_realize_to_strides"] = True
