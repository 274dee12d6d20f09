"""Scans whose results are only summed along a short axis, as the states of a selective scan are."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from ..graph.laziness import sole_reader
from ..graph.nodes import accumulator_type, arguments, context_of, value
from ..graph.shapes import is_one
from .formulas import Formula, FormulaReader, Label, Leaf, leaves
from .scan import ScanSite


@dataclass(frozen=True)
class SummedScan:
    """Labels number the axes of the terms that are summed."""

    site: ScanSite
    total: Node
    term: Formula
    states: dict[Leaf, int]  # the leaves that are outputs of the scan, and their numbers
    labels: tuple[Label, ...]  # of the scan's own axes
    summed: int

    @property
    def operands(self) -> list[Leaf]:
        return [leaf for leaf in dict.fromkeys(leaves(self.term)) if leaf not in self.states]

    @property
    def slots(self) -> int:
        return int(self.site.shape[self.labels.index(self.summed)])

    @property
    def result_labels(self) -> list[Label]:
        kept = [None] * arguments(self.total)["keepdim"]
        labels = [a if a in self.labels else None for a in range(value(self.total.args[0]).ndim)]
        return [*labels[: self.summed], *kept, *labels[self.summed + 1 :]]


def read_summed_scan(site: ScanSite) -> SummedScan | None:
    scan = site.node
    total, derived = sole_reader(scan)
    if not total or total.target is not torch.ops.aten.sum.dim_IntList or site.wants_positions:
        return None
    given, dtypes = arguments(total), [value(total).dtype, *(one.dtype for one in site.outputs)]
    terms, dtype = value(given["self"]), accumulator_type(dtypes[0])
    is_float = dtype.is_floating_point and all(accumulator_type(one) == dtype for one in dtypes)
    if not is_float or len(given["dim"] or ()) != 1 or context_of(total) != context_of(scan):
        return None

    if isinstance(value(scan), torch.Tensor):
        outputs = {scan: 0}
    else:
        outputs = {user: user.args[1] for user in scan.users if user.target is operator.getitem}
    axes = tuple(None if is_one(size) else axis for axis, size in enumerate(terms.shape))
    term = FormulaReader(dtype, (derived - set(outputs)).__contains__).read(
        Leaf(given["self"], axes)
    )
    states = [leaf for leaf in leaves(term) if leaf.node in derived]
    if len({leaf.labels for leaf in states}) != 1 or any(s.node not in outputs for s in states):
        return None
    labels, summed = states[0].labels, given["dim"][0] % terms.ndim
    # Each state must be read once: an axis that only the other operands have would repeat the scan.
    is_once = {*labels, None} == {*axes, None}
    is_across = summed in labels and labels[site.axis] not in (summed, None)
    if not (is_once and is_across and isinstance(terms.size(summed), int)):
        return None
    return SummedScan(site, total, term, {s: outputs[s.node] for s in states}, labels, summed)
