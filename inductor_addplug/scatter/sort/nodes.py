"""An ordering as a value in the graph: one node sorts, and the scatters take its result."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from ...graph import building
from ...graph.nodes import ancestors, value
from ...graph.size_nodes import as_arguments
from ...hardware.targets import Gpu
from ...inductor.gates import OPEN, Gate
from ...inductor.retarget import Lowered, retarget
from ...inductor.sizes import index_type
from ...sites.scatter import Index, ScatterSite
from ...sites.scatter_forms import identity_of
from ...sites.sortedness import is_sorted
from ..operands import Destinations
from ..problem import problem_of
from . import layout
from .launch import extents_of, sort
from .ordering import Ordering, read_ordering
from .plan import SortPlan, plan_sort
from .workspace import Workspace, reserve

# It lives only between our passes and our lowerings, and so has no kernel of its own.
torch.library.define(
    "addplug::_sort_index",
    "(Tensor[] indices, SymInt[] rows, SymInt[] entries, ScalarType dtype, bool wraps,"
    " bool stable) -> Tensor",
)
sort_index = torch.ops.addplug._sort_index.default


@torch.library.register_fake("addplug::_sort_index")
def _(indices: Any, rows: Any, entries: Any, dtype: torch.dtype, wraps: bool, stable: bool) -> Any:
    return indices[0].new_empty(
        layout.offsets(math.prod(rows), math.prod(entries))["end"], dtype=dtype
    )


def insert_sort(site: ScatterSite, indices: Sequence[Node], wraps: bool, stable: bool) -> Node:
    """A node just before the site's own, which orders its entries."""
    # In the joint graph, a size that is read from a gradient would be unknown to the forward.
    inputs = site.node.graph.find_nodes(op="placeholder")
    unrelated = set(inputs) - ancestors(site.node)
    tensors = {node for node in unrelated if isinstance(node.meta.get("val"), torch.Tensor)}
    rows, entries = (
        as_arguments([sizes[axis] for axis in axes], site.node.prev, tensors)
        for sizes, axes in ((site.shape, site.rows), (site.iteration_shape, site.entry_axes))
    )
    dtype = index_type([site.row_count, site.entry_count])
    arguments = list(indices), rows, entries, dtype, wraps, stable
    return building.call(site.node, site.node, sort_index, *arguments)


def read_sort(node: Node) -> ScatterSite:
    """A sort of one vector, as a scatter that sends its entries to the same rows."""
    (index,), (rows,), (entries,), _, wraps, _ = node.args
    return ScatterSite(
        node,
        value(index).new_empty([value(rows)]),
        iteration_shape=(value(entries),),
        indices=(Index(index, 0, 1, identity_of(index, [-1])),),
        follows={},
        column_axes=frozenset(),
        wraps=wraps,
        is_sorted=is_sorted(index, not wraps),
    )


class SharedOrdering:
    """The node that holds an ordering: a sort, or an input that the forward has saved."""

    def __init__(
        self,
        node: Node,
        geometry: ScatterSite,
        sums: Sequence[ScatterSite],
        workspaces: dict[Any, Workspace],
        gpu: Gpu,
        when: Gate = OPEN,
    ) -> None:
        """`geometry` says how the sort's indices make a row. `when` is open if the sums read it."""
        self.node, self.geometry, plan = node, geometry, None
        self._lowered: WeakKeyDictionary[Any, Ordering] = WeakKeyDictionary()
        if node.target is sort_index:
            indices, _, _, _, wraps, stable = node.args
            self.geometry = replace(geometry, wraps=wraps)
            plan = plan_sort(problem_of(geometry), gpu, stable)
            retarget(node, functools.partial(self._lower_sort, indices, plan, when))
        self._counters = reserve(workspaces, plan, geometry, sums, value(node).dtype)

    def _lower_sort(
        self, indices: Any, plan: SortPlan, when: Gate, lowered: Lowered
    ) -> ir.TensorBox:
        destinations = Destinations(self.geometry, lowered(indices))
        is_saved = any(user.op == "output" for user in V.graph.current_node.users)
        tensor, self._lowered[V.graph] = sort(
            destinations, plan, self._counters(), is_saved, OPEN if is_saved else when
        )
        return tensor

    def read(self, lowered: Lowered) -> Ordering:
        if V.graph not in self._lowered:
            extents = extents_of(self.geometry)
            self._lowered[V.graph] = read_ordering(lowered(self.node), extents, self._counters())
        return self._lowered[V.graph]
