"""Scatter-adds. The iteration space has the axes of the output, and then those of the entries."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from .. import report
from ..graph.nodes import accumulator_type, came_from, uniform_value, value
from ..graph.shapes import numel_hint
from ..hardware.targets import Ascend
from ..passes.inplace import may_overwrite_base
from ..report import Refusal
from ..settings import Settings
from ..sites.scatter import ScatterSite
from .dim_maps import broadcast
from .expressions import Code, Value
from .fusion import FusionGroup
from .spec import ROW_BYTES, IndexedDim, KernelSpec, Operand, Stage

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)


def claim(site: ScatterSite, chip: Ascend, settings: Settings) -> Refusal | None:
    node = site.node
    if site.bag:
        return Refusal("embedding_bag and its backward have no kernel for Ascend")
    if site.combiner != "sum" or not site.include_self:
        return Refusal("only plain sums have a kernel for Ascend")
    if site.fetches == "ranks":
        return Refusal("ranks come from a sort, since an atomic's old value is unsafe on Ascend")

    dtype = site.output.dtype
    is_ordered = settings.deterministic and dtype.is_floating_point
    width = numel_hint(site.shape[axis] for axis in site.column_axes)
    # Decomposed, `index_add` would accept a negative index.
    stock_is_wrong = dtype in _HALVES or is_ordered or came_from(node, "index_add") or site.fetches
    if width * dtype.itemsize < ROW_BYTES and not (stock_is_wrong or settings.takes_all):
        return Refusal("its rows are narrower than the 32 bytes that the chip moves at once")
    if site.fetches:
        template, reason = "serial_fetch_add", "the entries of a row must run in turn"
    elif is_ordered:
        template, reason = "sorted_segments", "deterministic algorithms fix the order of each sum"
    elif dtype == torch.int64:
        template, reason = "sorted_segments", "the chip has no 64-bit atomics"
    else:
        template, reason = "atomic_rows", "each entry is one atomic add of a row"
    for size, wanted in site.unchecked:
        torch._check(size == wanted)
    _build(site, KernelSpec(template, chip, Stage()), reason)
    return None


def _build(site: ScatterSite, spec: KernelSpec, reason: str) -> None:
    node, base, dtype, rank = site.node, site.base, site.output.dtype, len(site.shape)
    assert base is not None
    entries = list(range(rank, rank + len(site.entry_axes)))
    columns = {site.follows[axis]: axis for axis in site.column_axes}
    axes = columns | dict(zip(site.entry_axes, entries, strict=True))
    entering = [axes[axis] for axis in range(len(site.iteration_shape))]
    extents = [*site.shape, *(site.iteration_shape[axis] for axis in site.entry_axes)]
    wide = dtype if site.fetches else accumulator_type(dtype)

    in_place = spec.template == "atomic_rows" and wide == dtype and _overwrites_input(node, base)
    results: dict[Node, Any] = {node: range(rank)}
    if site.fetches:  # The results are what each entry found, and its row's last entry.
        results = {user: entering for user in sorted(node.users, key=lambda user: user.args[1])}
    alone = in_place or site.fetches
    group = FusionGroup(node, results, [*site.rows, *entries], takes_consumers=not alone)

    before, after = Code("entry"), Code("value")
    term = before.convert(group.read(before, site.source, entering), dtype)
    if (alpha := group.read(before, site.alpha, ())) != 1:
        term = before.apply("mul", dtype, term, alpha)

    indexed_dims = []
    for index, axis, end, _ in site.indices:
        varies = broadcast(index, [at if at in entries else None for at in entering[:end]])
        indexed_dims.append(
            IndexedDim(axis, group.operand(index, varies), site.wraps, report.op_name(node))
        )
    follows = [axes[site.follows[axis]] if axis in site.follows else None for axis in range(rank)]
    spec = replace(
        spec,
        before=before.stage([before.convert(term, wide)]),
        states=[wide],
        walked=entries,
        destination=Operand("totals", wide, follows, indexed_dims),
    )
    if in_place:
        return group.commit_update(spec, extents, reason, base)

    if site.fetches:
        found = [("state0", Operand("out0", dtype, entering))]
        stage = after.stage([group.read(after, base, range(rank))], found)
        return group.commit(replace(spec, after=stage), extents, reason)
    total = after.convert(Value("state0", wide), dtype)
    if uniform_value(base) != 0:
        total = after.apply("add", dtype, group.read(after, base, range(rank)), total)
    group.define(after, node, total)
    return group.commit(replace(spec, after=group.storing(after)), extents, reason)


def _overwrites_input(node: Node, base: Node) -> bool:
    copies = (user for user in node.users if user.target is aten.copy_.default)
    is_copied_back = any(copy.args[:2] == (base, node) for copy in copies)
    return is_copied_back and value(base).ndim > 0 and may_overwrite_base(node, ())
