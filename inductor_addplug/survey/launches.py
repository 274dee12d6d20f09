"""From the kernels of a graph to the sites for which they were written."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor import ir
from torch.fx import Graph, Node, map_arg

from ..graph.nodes import arguments, reached, value
from ..graph.shapes import size_hint
from ..inductor.buffers import LaunchBuffer
from ..npu import runtime
from ..npu.accesses import Layout
from .marks import Mark, marks_of


class Kernel(NamedTuple):
    makers: Sequence[Node]  # the nodes whose lowerings wrote its parts
    launches: int = 1


def maker_of(operation: Any, graph: Graph) -> Node | None:
    """The node that was being lowered when this piece of IR was made.

    Its later origins are the lazy operands, and may have nothing to do with the kernel.
    """
    return next((origin for origin in operation.origins if origin.graph is graph), None)


def scheduled_kernels(scheduler: Any, graph: Graph) -> Iterator[Kernel]:
    """Ours, stock's and calls of ATen alike, once the scheduler has fused them."""
    for fused in scheduler.nodes:
        parts = (n.node for n in fused.get_nodes() if n.get_name() not in scheduler.removed_ops)
        makers = (maker_of(part, graph) for part in parts if _runs_on_device(part))
        yield Kernel(list(filter(None, makers)))


def _runs_on_device(operation: Any) -> bool:
    if isinstance(operation, ir.NopKernel | ir.MultiOutput | ir.AssertScalar):
        return False
    if isinstance(operation, LaunchBuffer):
        return not operation.is_idle
    return getattr(operation, "op_overload", None) not in (*runtime.OPERATORS, runtime.update)


def held_by_launches(scheduler: Any) -> Iterator[Node]:
    """The nodes that are computed inside our templates for scatters and scans."""
    for fused in scheduler.nodes:
        parts = [node.node for node in fused.get_nodes()]
        if any(isinstance(part, LaunchBuffer) for part in parts):
            yield from (origin for part in parts for origin in part.origins)


def ascend_kernels(graph: Graph) -> Iterator[Kernel]:
    """One call of the NPU's runtime makes several launches, which the scheduler never sees."""
    for node in graph.nodes:
        if node.target in runtime.OPERATORS:
            given = map_arg(arguments(node), value)
            written = {f"out{number}": fake for number, fake in enumerate(value(node))}
        elif node.target is auto_functionalized and node.args[0] is runtime.update:
            given = map_arg(node.kwargs, value)
            written = {"totals": given["table"]}
        else:
            continue
        layouts = {
            name: Layout(_hints(fake.shape), _hints(fake.stride()))
            for name, fake in runtime.by_name(given["inputs"], written).items()
        }
        yield Kernel(
            [node], runtime.count_launches(given["job"], _hints(given["extents"]), layouts)
        )


def _hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(size_hint, sizes))


def count_launches(kernels: Sequence[Kernel], owners: Mapping[Mark, int]) -> Counter[int]:
    """The launches of each owner. A kernel that serves several counts for the first alone."""
    counts = Counter[int]()
    for kernel in kernels:
        helped = (node for maker in kernel.makers for node in _helped_by(maker))
        marks = (mark for node in (*kernel.makers, *helped) for mark in marks_of(node))
        if (owner := next((owners[mark] for mark in marks if mark in owners), None)) is not None:
            counts[owner] += kernel.launches
    return counts


def _helped_by(maker: Node) -> list[Node]:
    """The nodes that this one may be working for, the earliest first."""
    if maker.target is torch.ops.aten.full.default:  # It is the base of a scatter in place.
        return [user for user in maker.users if user.args and user.args[0] is maker]
    # A node of ours that is not itself a site, such as a sort, works for the next site.
    is_helper = "addplug" in maker.meta and not any(marks_of(maker))
    return sorted(reached([maker], lambda node: node.users)) if is_helper else []
