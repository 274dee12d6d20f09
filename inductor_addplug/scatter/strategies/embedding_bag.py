"""The forward of `embedding_bag`: sorted segments, whose offsets make a sort unnecessary."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops

from ... import report
from ...graph.nodes import value
from ...hardware.targets import Gpu
from ...inductor.buffers import pointwise, reader
from ...inductor.retarget import Lowered, retarget
from ...inductor.sizes import Expr
from ...report import Refusal
from ...settings import Settings
from ...sites.scatter import ScatterSite
from ..bag_gradient import bag_of_each_lookup
from ..operands import Operands, Tensors
from ..plan import plan_bags
from ..plan_types import Segments
from ..problem import problem_of
from ..sort.ordering import Ordering
from .segmented import sum_segments


def claim_bags(sites: Sequence[ScatterSite], gpu: Gpu, settings: Settings) -> None:
    for site in sites:
        if isinstance(plan := plan_bags(problem_of(site), gpu, settings), Refusal):
            report.record(site.node, None, plan.reason)
        else:
            retarget(site.node, functools.partial(_lower, site, gpu, plan))


def _tensors(given: Mapping[str, Any]) -> Tensors:
    table, indices, weights = given["weight"], given["indices"], given["per_sample_weights"]
    (rows, width), (lookups,) = table.get_size(), indices.get_size()
    dtype, device = table.get_dtype(), table.get_device()
    read_table, read_index = reader(table), reader(indices)
    read_weight = None if weights is None else reader(weights)

    def load(lookup: Expr, column: Expr) -> Any:
        row = read_table(ops.indirect_indexing(read_index(lookup), rows, wrap_neg=False), column)
        return ops.mul(row, read_weight(lookup)) if read_weight else row

    zero = lowering.full([], 0, dtype=dtype, device=device)
    source = pointwise(load, [lookups, width], dtype, device)
    return Tensors(zero, [bag_of_each_lookup(indices, _offsets(given))], source)


def _offsets(given: Mapping[str, Any]) -> Any:
    """On CUDA, eager ignores the last offset, and ends the last bag where the lookups end."""
    offsets = given["offsets"]
    if given["include_last_offset"] and offsets.get_device().type == "cuda":
        return lowering.slice_(offsets, 0, 0, offsets.get_size()[0] - 1, clamp=False)
    return offsets


def _lower(site: ScatterSite, gpu: Gpu, plan: Segments, lowered: Lowered) -> Sequence[Any]:
    given = lowered(site.bag)
    tensors, offsets = _tensors(given), _offsets(given)
    operands, (_, *extras) = Operands(site, tensors, gpu), value(site.node)
    lookups = operands.entries
    begin = _boundaries(offsets, lookups)

    def length(bag: Expr) -> Any:
        first, end = begin(bag), begin(bag + 1)
        zero, last = ops.constant(0, torch.int64), ops.index_expr(lookups, torch.int64)
        is_later = ops.gt(ops.index_expr(bag, torch.int64), zero)
        checks = [
            ops.where(is_later, ops.ge(first, zero), ops.eq(first, zero)),
            ops.le(first, end),
            ops.le(end, last),
        ]
        ops.device_assert_async(
            functools.reduce(ops.logical_and, checks),
            "embedding_bag: the offsets must start at 0, ascend, and lie within the indices",
        )
        return ops.sub(end, first)

    (sums,) = sum_segments([operands], plan, Ordering.of_ranges(operands.rows, begin, length))

    # ATen's backward reads the other outputs. Each device has its own shapes for them.
    loads = reader(tensors.indices[0]), length, lambda _: ops.constant(0, torch.int64)
    return [sums, *map(_shaped_like, extras, loads)]


def _boundaries(offsets: Any, lookups: Expr) -> Callable[[Expr], Any]:
    """Where each bag begins, and after the last, where the lookups end."""
    read, (count,) = reader(offsets), offsets.get_size()

    def begin(bag: Expr) -> Any:
        is_given = ops.lt(ops.index_expr(bag, torch.int64), ops.index_expr(count, torch.int64))
        given = ops.masked(is_given, lambda: ops.to_dtype(read(bag), torch.int64), 0)
        return ops.where(is_given, given, ops.index_expr(lookups, torch.int64))

    return begin


def _shaped_like(fake: torch.Tensor, load: Callable[[Expr], Any]) -> Any:
    extents = ir.convert_shape_to_inductor(fake.shape)
    return pointwise(
        lambda at: ops.to_dtype(load(at), fake.dtype), extents, fake.dtype, fake.device
    )
