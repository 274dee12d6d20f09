"""The tables that scatters gather from."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ..inductor.sizes import estimate, estimate_product
from ..inductor.twins import Lowered, retarget
from ..nodes import fuses, is_pointwise, is_view, reached, value, viewed
from .spellings import is_scatter

aten = torch.ops.aten

_GATHERS = (aten.index.Tensor, aten.gather.default, aten.embedding.default)
_MASKS = (torch.bool, torch.uint8)
_CHEAP_OPERATIONS = 10


def store_costly_tables(gathers: Iterable[Node]) -> None:
    """Stock computes a lazy table anew for each entry that gathers from it."""
    for gather in gathers:
        lower = functools.partial(_lower_gather, gather.target, gather.args, gather.kwargs)
        retarget(gather, lower)


def recompute_in_backward(scatters: Iterable[Node]) -> None:
    """In a joint graph: saves tables and indices in place of what was gathered, and no zeros."""
    if not (scatters := list(scatters)):
        return
    # Stock would also recompute from an input that the forward has since overwritten.
    for copy in scatters[0].graph.find_nodes(op="call_function", target=aten.copy_.default):
        for reader in _forward_readers(copy.args[0]):
            if reader is not copy:
                reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    bases = [viewed(node.args[0]) for node in scatters]
    gathers = [node for node in expanding_gathers(scatters) if _is_always_fused(node)]
    for node in [*gathers, *(base for base in bases if base.target is aten.full.default)]:
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def expanding_gathers(scatters: Iterable[Node]) -> Iterator[Node]:
    """The gathers that fuse into these scatters, and read each element twice on average."""
    operands = (source for node in scatters for source in node.all_input_nodes)
    for node in reached(operands, lambda node: node.all_input_nodes if fuses(node) else ()):
        if node.target in _GATHERS:
            is_masked = any(value(n).dtype in _MASKS for n in node.all_input_nodes[1:])
            if _elements(node) >= 2 * _elements(node.args[0]) and not is_masked:
                yield node


def _elements(node: Node) -> int:
    return estimate_product(value(node).shape)


def _forward_readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if is_view(user):
            yield from _forward_readers(user)
        elif user.op == "call_function" and user.meta.get("partitioner_tag") == "is_forward":
            yield user


def _is_always_fused(node: Node) -> bool:
    return all(
        _is_always_fused(user)
        if is_view(user)
        else is_pointwise(user) or is_scatter(user) or user.target is aten.sum.dim_IntList
        for user in node.users
    )


def _lower_gather(op: Any, args: Any, kwargs: Any, lowered: Lowered) -> Any:
    table = lowered(args[0])
    if _is_costly(table):
        table.realize()
    return lowering.lowerings[op](*lowered(args), **lowered(kwargs))


def _is_costly(table: Any) -> bool:
    """Whether computing an element takes more bytes than loading it would, or much arithmetic."""
    lazy = table
    while isinstance(lazy, ir.MutableBox | ir.BaseView):
        lazy = lazy.data
    if not isinstance(lazy, ir.Pointwise):
        return False
    elements = estimate(lazy.get_numel())
    loaded = sum(
        V.graph.get_dtype(read.name).itemsize
        for read in lazy.get_reads()
        if 2 * estimate(read.get_numel()) >= elements
    )
    is_long = lazy.inner_fn_opcount().num_ops > _CHEAP_OPERATIONS
    return bool(loaded > lazy.get_dtype().itemsize or is_long)
