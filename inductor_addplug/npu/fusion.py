"""A site with the neighbours that run in its kernels, and the call that replaces them all."""

import heapq
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from .. import report
from ..graph.building import call, erase_unused
from ..graph.nodes import arguments, context_of, device_of, uniform_value, value
from ..graph.shapes import same_sizes
from ..graph.size_nodes import as_arguments
from ..sites.add import is_add
from . import runtime
from .dim_maps import FLIPS, broadcast, compose, invert, source_dims
from .expressions import Code, Value, evaluate, is_expressible
from .gathers import Gather, read_gather, repeats_a_block
from .spec import DimMap, IndexedDim, KernelSpec, Operand, Stage, axis_of, to_text

aten, prims = torch.ops.aten, torch.ops.prims

# More than this on either side would leave too little of the Unified Buffer for a tile.
_MOST_NEIGHBOURS = 24
DECLINED = "addplug_declined"  # marks a node that has been left to torch_npu


def _is_counter(node: Node) -> bool:
    return node.target is prims.iota.default and not any(
        isinstance(arguments(node)[name], Node) for name in ("start", "step")
    )


def _is_fusable(node: Node) -> bool:
    """Whether a kernel of ours may work out this node as it reads it."""
    if node.meta.get(DECLINED):
        return False
    return is_expressible(node) or source_dims(node) is not None or read_gather(node) is not None


class FusionGroup:
    """`results` are the site's own, with their maps into its iteration space.

    A gather is fused only if its index varies along `scalar_axes` alone, since the chip would
    otherwise read it one element at a time. Likewise a flip, only along `flippable`.
    """

    def __init__(
        self,
        site: Node,
        results: Mapping[Node, DimMap],
        scalar_axes: Collection[int],
        *,
        flippable: int | None = None,
        repeating: Collection[int] = (),  # axes along which a block may repeat
        takes_consumers: bool = True,
    ) -> None:
        self.site, self.scalar_axes = site, scalar_axes
        self.flippable, self.repeating = flippable, repeating
        self.members = {node: broadcast(node, dim_map) for node, dim_map in results.items()}
        self.last = site  # the call will stand just after it
        self.views: list[Node] = []
        if takes_consumers:
            self._take_consumers()
        self.producers = self._private_producers()
        self.inputs: list[Node] = []
        self.outputs = [node for node in self.members if not self._is_private(node)]
        self.values: dict[tuple[Code, Node, DimMap], Value] = {}

    def _take_consumers(self) -> None:
        """In the graph's order. The call must come before the first user that is left outside."""
        queue = sorted({user for node in self.members for user in node.users})
        seen, is_pinned = set(queue), False
        while queue and len(self.members) < _MOST_NEIGHBOURS:
            node = heapq.heappop(queue)
            dim_map = self._dim_map_of_consumer(node)
            sources = (source for source in node.all_input_nodes if source not in self.members)
            if dim_map is None or (is_pinned and any(source > self.last for source in sources)):
                is_pinned = True
                continue
            self.members[node] = dim_map
            self.last = self.last if is_pinned else node
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(queue, user)
        # A view must go on sharing memory with its source.
        for node in reversed(list(self.members)):
            if getattr(node.target, "is_view", False) and not self._is_private(node):
                del self.members[node]
                self.views.insert(0, node)

    def _dim_map_of_consumer(self, node: Node) -> DimMap | None:
        if context_of(node) != context_of(self.site):
            return None
        sources = [source for source in node.all_input_nodes if source in self.members]
        dim_map, dims = self.members[sources[0]], source_dims(node)
        if dims is not None and node.target is not aten.expand.default:
            if node.target in FLIPS and not self._may_flip(dims, dim_map):
                return None
            return compose(invert(dims, value(node).ndim), dim_map)
        if is_expressible(node) and all(
            self.members[source] == dim_map and same_sizes(value(source).shape, value(node).shape)
            for source in sources
        ):
            return dim_map
        return None

    def _may_flip(self, dims: DimMap, dim_map: DimMap) -> bool:
        flipped = (at for dim, at in enumerate(dim_map) if dims[dim] != dim)
        return all(at is None or axis_of(at) == self.flippable for at in flipped)

    def _is_private(self, node: Node) -> bool:
        return all(user in self.members for user in node.users)

    def _private_producers(self) -> set[Node]:
        """Those that nothing else reads. The others are stored anyway."""
        inside, found = {self.site, *self.members}, set[Node]()
        pending = {source for node in inside for source in node.all_input_nodes} - inside
        while pending and len(found) < _MOST_NEIGHBOURS:
            pending.remove(node := max(pending))
            is_private = all(user in inside or user in found for user in node.users)
            if is_private and _is_fusable(node) and context_of(node) == context_of(self.site):
                found.add(node)
                pending |= set(node.all_input_nodes) - inside
        return found

    def read(self, code: Code, argument: Any, dim_map: DimMap) -> Any:
        """The value of an argument that broadcasts to `dim_map`. A plain number stays one."""
        if not isinstance(argument, Node):
            return argument
        if not isinstance(value(argument), torch.Tensor):
            return code.load(self.operand(self._tensor_of_number(argument), ()))
        key = code, argument, broadcast(argument, dim_map)
        if key not in self.values:
            self.values[key] = self._compute(*key)
        return self.values[key]

    def define(self, code: Code, result: Node, known: Value) -> None:
        self.values[code, result, self.members[result]] = known

    def _compute(self, code: Code, node: Node, dim_map: DimMap) -> Value:
        dtype = value(node).dtype
        if (number := uniform_value(node)) is not None:
            return code.cast(number, dtype)
        if _is_counter(node):
            position, given = code.load(Operand(None, dtype, dim_map)), arguments(node)
            if (given["start"], given["step"]) == (0, 1):
                return position
            return code.apply("fma", dtype, position, given["step"], given["start"])
        is_ours = node in self.members or node in self.producers
        dims = source_dims(node)
        if dims is not None and (node.target not in FLIPS or self._may_flip(dims, dim_map)):
            return self.read(code, node.args[0], compose(dims, dim_map))
        if is_ours and is_expressible(node):
            return evaluate(code, node, lambda argument: self.read(code, argument, dim_map))
        gather = read_gather(node) if is_ours else None
        gathered = gather and self._gathered(gather, dim_map, report.op_name(node))
        return code.load(gathered or self.operand(node, dim_map))

    def _gathered(self, gather: Gather, dim_map: DimMap, op: str) -> Operand | None:
        own = compose(gather.dim_map, dim_map)
        if dim_map and dim_map[-1] in self.repeating and repeats_a_block(gather):
            return replace(self._stored(gather.source, (*own[:-1], dim_map[-1])), repeats=True)
        indices = {
            dim: (index, compose(at, dim_map)) for dim, (index, at) in gather.indices.items()
        }
        axes = {axis_of(at) for _, varies in indices.values() for at in varies if at is not None}
        if not axes <= set(self.scalar_axes):
            return None
        indexed_dims = [
            IndexedDim(dim, self.operand(*i), gather.wraps, op) for dim, i in indices.items()
        ]
        return replace(self._stored(gather.source, own), indexed_dims=indexed_dims)

    def operand(self, node: Node, dim_map: DimMap) -> Operand:
        """A tensor that the call receives. Inductor might copy a view, so it gets the source."""
        while node.target not in FLIPS and (dims := source_dims(node)) is not None:
            node, dim_map = node.args[0], compose(dims, dim_map)
        return self._stored(node, dim_map)

    def _stored(self, node: Node, dim_map: DimMap) -> Operand:
        if node not in self.inputs:
            self.inputs.append(node)
        return Operand(f"in{self.inputs.index(node)}", value(node).dtype, dim_map)

    def _tensor_of_number(self, number: Node) -> Node:
        options = {"dtype": torch.int64, "device": device_of(self.site)}
        return self._call(aten.full.default, [], number, **options)

    def storing(self, code: Code) -> Stage:
        """Ends the stage that works out the outputs."""
        stores = []
        for number, node in enumerate(self.outputs):
            dim_map, dtype = self.members[node], value(node).dtype
            stores.append(
                (self.read(code, node, dim_map).name, Operand(f"out{number}", dtype, dim_map))
            )
        return code.stage(stores=stores)

    def _call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        self.last = call(self.last.next, self.site, op, *args, **kwargs)
        return self.last

    def commit(self, spec: KernelSpec, extents: Sequence[Any], reason: str) -> None:
        """Replaces the group by one call that makes its outputs."""
        fakes = [value(node) for node in self.outputs]
        spec = replace(spec, outputs=[(fake.dtype, fake.ndim) for fake in fakes])
        layouts = [size for fake in fakes for size in (*fake.shape, *fake.stride())]
        sizes = self._sizes(extents), self._sizes(layouts)
        op = runtime.run_indexed if spec.has_indices else runtime.run
        made = self._call(op, to_text(spec), self.inputs, *sizes, device_of(self.site))
        self._hand_over(made, range(len(fakes)), spec.template, reason)

    def commit_update(
        self, spec: KernelSpec, extents: Sequence[Any], reason: str, table: Node
    ) -> None:
        """Likewise, for a call that overwrites `table`. Inductor copies it first if it must."""
        given = {"job": to_text(spec), "inputs": self.inputs, "extents": self._sizes(extents)}
        made = self._call(auto_functionalized, runtime.update, table=table, **given)
        self._hand_over(made, [1], spec.template, reason)

    def _sizes(self, sizes: Sequence[Any]) -> list[Any]:
        nodes = as_arguments(sizes, self.last, {self.site, *self.members, *self.views})
        self.last = max([self.last, *(node for node in nodes if isinstance(node, Node))])
        return nodes

    def _hand_over(self, made: Node, positions: Iterable[int], template: str, reason: str) -> None:
        for node, position in zip(self.outputs, positions, strict=True):
            node.replace_all_uses_with(self._call(operator.getitem, made, position))
        for view in self.views:
            self.last.append(view)
            self.last = view
        fused = erase_unused({self.site, *self.members})
        report.record(self.site, template, reason, fused)
        for node in fused:
            if is_add(node) and node is not self.site:
                report.record(node, template, "it is fused into its neighbour's kernel", fused)
