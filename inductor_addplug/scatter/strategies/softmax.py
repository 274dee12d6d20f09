"""An edge softmax and its weighted sums in one pass over the ordering, by an online softmax."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.virtualized import ops
from torch.fx import Node

from ... import monoids
from ...graph import building
from ...graph.nodes import accumulator_type, value
from ...hardware.targets import Gpu
from ...inductor.arithmetic import Evaluator
from ...inductor.buffers import reader
from ...inductor.retarget import Lowered, retarget
from ...inductor.sizes import Expr, product, unravel
from ...monoids import State
from ...passes.siblings import merge_nodes
from ...passes.softmax import EdgeSoftmax, Factor
from ...sites.formulas import ENTRY, ROW, Leaf, column_axes, holds_sum, result_of
from ..heads import Heads
from ..operands import Target
from ..plan_types import Segments
from ..sort.nodes import SharedOrdering
from .segmented import Pass, run_pass


def claim_softmax(softmax: EdgeSoftmax, plan: Segments, shared: SharedOrdering, gpu: Gpu) -> Node:
    """Returns the node that stands for all its scatters."""
    sources = {site.source for site in softmax.sites}
    bases = [(site.base, site.order) for site in softmax.sites]
    node = merge_nodes(softmax.nodes, _edge_softmax, (softmax.inputs, bases))
    retarget(node, functools.partial(_lower, softmax, plan, shared, gpu), ordering=shared.node)
    building.erase_unused(sources)
    return node


def _edge_softmax(inputs: Any, bases: Any) -> list[torch.Tensor]:
    """The node's fake results, which Inductor may ask for. Only the lowering computes values."""
    return [
        torch.empty_permuted(base.shape, order, dtype=base.dtype, device=base.device)
        for base, order in bases
    ]


def _lower(
    softmax: EdgeSoftmax, plan: Segments, shared: SharedOrdering, gpu: Gpu, lowered: Lowered
) -> list[Any]:
    targets = [
        Target(site, lowered(site.base), [lowered(site.indices[0].node)], gpu)
        for site in softmax.sites
    ]
    widest = next(target for target in targets if target.site is softmax.widest)
    extents = [widest.shape[axis] for axis in column_axes(widest.site)]
    counts = [len(column_axes(site)) for site in softmax.sites]
    # Where no sum is wider than the scores, each column has a softmax of its own.
    split = counts[0] if counts[0] < len(extents) else 0
    heads = Heads(product(extents[:split]), product(extents[split:]))
    are_narrow = [count < len(extents) for count in counts]
    dtype, sharpness = accumulator_type(widest.dtype), softmax.sums[0].sharpness
    loaders = {node: reader(lowered(node)) for node in softmax.inputs}
    results = list(map(result_of, softmax.sites))
    operands = (leaf for one in softmax.sums for leaf in one.row_operands)
    row_leaves = [leaf for leaf in dict.fromkeys(operands) if leaf not in results]

    def load(leaf: Leaf, item: Expr, head: Expr, within: Expr) -> Any:
        columns = [*unravel(head, extents[:split]), *unravel(within, extents[split:])]
        places: dict[Any, Expr] = {ENTRY: item, ROW: item, None: 0} | dict(enumerate(columns))
        return loaders[leaf.node](*(places[label] for label in leaf.labels))

    def as_stored(number: Any) -> Any:
        """Whoever else computes the weights reads the maximum and a dot product after rounding."""
        if not softmax.top.node.users:
            return number
        return ops.to_dtype(number, softmax.top.output.dtype, dtype, use_compute_types=False)

    def message(*point: Expr) -> State:
        compute = Evaluator(lambda leaf: load(leaf, *point), dtype)
        score, one = compute(softmax.score), ops.constant(1, dtype)
        score = ops.to_dtype(as_stored(score), dtype) if holds_sum(softmax.score) else score
        return [score, *(_times(one, s.inner, compute) for s in softmax.sums)]

    def of_row(row: Expr, head: Expr, within: Expr) -> list[Any]:
        places = (head if narrow else heads.column(head, within) for narrow in are_narrow)
        bases = [target.base(row, place) for target, place in zip(targets, places, strict=True)]
        return [*bases, *(load(leaf, row, head, within) for leaf in row_leaves)]

    def finish(total: State, count: Any, loaded: Sequence[Any]) -> list[Any]:
        known = dict(zip(row_leaves, loaded[len(targets) :], strict=True))
        compute, (highest, *sums) = Evaluator(known.__getitem__, dtype), total
        has_entries, top = ops.gt(count, ops.constant(0, torch.int64)), targets[0]
        maximum = top.reduction.finish(top.reduction.lift(highest), count, loaded[0])
        maximum = ops.where(has_entries, maximum, loaded[0])  # A score of -inf is no empty row.
        known[results[0]] = as_stored(maximum)
        finished = [maximum]
        for number, (one, own) in enumerate(zip(softmax.sums, sums, strict=True), 1):
            gap = ops.mul(ops.sub(highest, compute(one.shift)), compute(sharpness))
            own = _times(ops.mul(own, ops.exp(gap)), one.outer, compute)
            own = ops.where(has_entries, own, compute(0.0))
            finished.append(targets[number].reduction.finish([own], count, loaded[number]))
            known[results[number]] = finished[-1]
        return finished

    work = Pass(
        targets=targets,
        are_narrow=are_narrow,
        heads=heads,
        monoid=monoids.online_softmax(dtype, len(softmax.sums), sharpness),
        narrow_state=are_narrow,
        message=message,
        of_row=of_row,
        row_types=[*(t.dtype for t in targets), *(value(leaf.node).dtype for leaf in row_leaves)],
        finish=finish,
        hoists_by_head=False,  # A launch to store them in order costs more than it saves.
        sums_over_heads=holds_sum(softmax.score),
    )
    return run_pass(work, plan, shared.read(lowered))


def _times(total: Any, factors: Sequence[Factor], compute: Evaluator) -> Any:
    for formula, divides in factors:
        total = (ops.truediv if divides else ops.mul)(total, compute(formula))
    return total
