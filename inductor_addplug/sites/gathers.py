"""Gathers of whole rows by one vector of indices, in any spelling."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.fx import Node

from ..graph.nodes import is_broadcast, is_view, value
from ..graph.shapes import same_sizes
from .scatter import ScatterSite
from .scatter_forms import identity_of

aten = torch.ops.aten


class RowGather(NamedTuple):
    node: Node
    axis: int  # of the table's rows, and of the result's entries
    identity: Hashable  # of the index

    def finds_rows_of(self, site: ScatterSite) -> bool:
        """Whether each entry reads the row that the scatter sends it to."""
        rows = value(self.node.args[0]).size(self.axis)
        return self.identity == site.indices[0].identity and same_sizes([rows], [site.row_count])


def read_gather(node: Node) -> RowGather | None:
    if node.target is aten.gather.default and (rank := value(node).ndim):
        axis, index = node.args[1] % rank, node.args[2]
        others = [other for other in range(rank) if other != axis]
        sizes = ([value(one).size(other) for other in others] for one in (node, node.args[0]))
        is_vector = same_sizes(*sizes) and all(is_broadcast(index, other) for other in others)
        is_vector &= value(node.args[0]).ndim == rank
        return RowGather(node, axis, identity_of(index, [axis - rank])) if is_vector else None
    if node.target is aten.index.Tensor and not any(node.args[1][:-1]):
        axis, index = len(node.args[1]) - 1, node.args[1][-1]
    elif node.target is aten.embedding.default:
        axis, index = 0, node.args[1]
    else:
        return None
    is_vector = (
        index and value(index).ndim == 1 and value(index).dtype in (torch.int64, torch.int32)
    )
    return RowGather(node, axis, identity_of(index, [-1])) if is_vector else None


def as_vector(site: ScatterSite) -> Node | None:
    """The index of a flat scatter, without the views that spread it over the columns."""
    (index,) = site.indices
    node = index.node
    while value(node).ndim > 1 and is_view(node):
        node = node.args[0]
    is_whole = same_sizes(value(node).shape, [site.entry_count])
    return node if is_whole and identity_of(node, [-1]) == index.identity else None
