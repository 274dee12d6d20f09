"""Stock's Triton scheduling for one graph, with our own kernels written by us."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.virtualized import V
from torch.fx import Node

from .. import report
from ..workarounds.second_update import would_race
from ..workarounds.stock_kernel import StockKernel
from .buffers import LaunchBuffer
from .codegen import KernelWriter
from .launch import Launch
from .sizes import product, ravel
from .stock_candidate import stock_text
from .variants import is_baked

# It is given a kernel's nodes, and the template of ours that already hosts them, if any.
# It returns the launch of a pointwise template, or None to leave the kernel as it is.
PointwiseHook = Callable[[Sequence[Any], str | None], Launch | None]


def origins(nodes: Sequence[Any]) -> list[Node]:
    return list(dict.fromkeys(origin for node in nodes for origin in node.node.origins))


class Scheduling(TritonScheduling):
    kernel_type = StockKernel

    def __init__(self, scheduler: Any, pointwise: PointwiseHook) -> None:
        super().__init__(scheduler)
        self.pointwise = pointwise

    def can_fuse(self, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        buffer = first.get_template_node()
        if isinstance(buffer, LaunchBuffer) and (
            not buffer.results or second.has_aliasing_or_mutation()
        ):
            return False
        return not would_race(first, second) and super().can_fuse(first, second, *args, **kwargs)

    can_fuse_vertical = can_fuse_horizontal = can_fuse

    def codegen_template(self, template: Any, epilogue: Any, prologue: Any, **kwargs: Any) -> Any:
        buffer = template.node
        if not isinstance(buffer, LaunchBuffer):
            return super().codegen_template(template, epilogue, prologue, **kwargs)
        nodes = [template, *epilogue]
        expected = self._write(KernelWriter(buffer.launch, nodes, buffer))
        buffer.is_idle = expected is None
        if expected and expected.decisions:  # A helper launch has the same origins, but no adds.
            self.pointwise(nodes, expected.template)
        return None

    def codegen_node_schedule(self, features: Any) -> Any:
        nodes = list(features.scheduler_nodes())
        launch = self.pointwise(nodes, None)
        if launch is None:
            return super().codegen_node_schedule(features)
        may_yield = launch.yields_to_stock and not is_baked()
        stock = functools.partial(stock_text, self, features) if may_yield else None
        self._write(KernelWriter(launch, nodes, None, stock))
        return None

    def _write(self, writer: KernelWriter) -> Launch | None:
        expected = writer.write()
        self.free_buffers_in_scheduler()
        if expected:
            remark = "; tuning may prefer stock's kernel" if writer.stock else ""
            for decision in expected.decisions:
                reason = decision.reason + remark
                report.record(decision.node, expected.template, reason, origins(writer.nodes))
        return expected


def install_scheduling(
    nodes: Sequence[Any], is_ours: Callable[[torch.device], bool], pointwise: PointwiseHook
) -> None:
    """Swaps the Triton backend of these nodes' scheduler, and of no other."""
    _invite_consumers(nodes)
    _keep_order_of_draws([node for node in nodes if _draws(node) and is_ours(node.get_device())])
    for node in nodes:
        device, scheduler = node.get_device(), node.scheduler
        if (
            node.is_extern()
            or device is None
            or device.type not in ("cuda", "cpu")
            or not is_ours(device)
        ):
            continue
        backend = scheduler.get_backend(device)
        if type(backend) is TritonScheduling:
            scheduler.backends[device] = Scheduling(scheduler, pointwise)
        elif type(getattr(backend, "_triton_scheduling", None)) is TritonScheduling:
            backend._triton_scheduling = Scheduling(scheduler, pointwise)


def _draws(node: Any) -> bool:
    op = getattr(node.node, "op_overload", None)
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _keep_order_of_draws(draws: Sequence[Any]) -> None:
    """Stock orders kernels to save memory, so our buffers could make two random draws swap."""
    for earlier, later in itertools.pairwise(draws):
        names = (node.get_outputs()[0].get_name() for node in (earlier, later))
        later.add_fake_dep(WeakDep(*names, is_fake=True))
    if len(draws) > 1:
        draws[0].scheduler.compute_ancestors()


def _invite_consumers(nodes: Sequence[Any]) -> None:
    """Stock fuses a read only to a write that is spelled the same: with the same loops and sizes.

    A template can serve any consumer that visits its result in memory order, so it declares one
    more write for each spelling of that order.
    """
    writers = {
        result.get_name(): node
        for node in nodes
        if isinstance(node.node, LaunchBuffer)
        for result in node.node.results
    }
    for node in nodes:
        for read in node.read_writes.reads:
            if read.name in writers and isinstance(read, MemoryDep) and _is_in_memory_order(read):
                writers[read.name].read_writes.writes.add(read)


def _is_in_memory_order(read: MemoryDep) -> bool:
    simplify, numel = V.graph.sizevars.simplify, V.graph.get_numel(read.name)
    in_order = simplify(read.index - ravel(read.var_names, read.size)) == 0
    return in_order and simplify(product(read.size) - numel) == 0
