"""Scans whose results are only summed, as the states of a selective scan and their gradients are.

The scanned axis has the label `STEP`. The other axes are numbered, but for those of size one.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import library
from ..graph.nodes import (
    accumulator_type,
    aliases,
    arguments,
    context_of,
    fuses,
    reached,
    reads_layout,
    value,
)
from ..graph.shapes import is_one, same_sizes
from .formulas import Formula, FormulaReader, Label, Leaf, leaves
from .scan import ScanSite

aten, prims = torch.ops.aten, torch.ops.prims

STEP = "step"


class Result(NamedTuple):
    """An output of one of the scans. With a `fill`, that of the step before, if there is one."""

    scan: int
    number: int
    fill: float | None = None


class Total(NamedTuple):
    node: Node
    term: Formula
    axes: tuple[Label, ...]  # of its terms
    dims: list[int]
    keepdim: bool

    @property
    def summed(self) -> set[Label]:
        return {self.axes[dim] for dim in self.dims} - {None}

    @property
    def labels(self) -> tuple[Label, ...]:
        kept = (dim for dim in range(len(self.axes)) if self.keepdim or dim not in self.dims)
        return tuple(None if dim in self.dims else self.axes[dim] for dim in kept)


class LastState(NamedTuple):
    node: Node
    number: int  # among the outputs of the first scan
    labels: tuple[Label, ...]


@dataclass(frozen=True)
class SummedScans:
    """A scan from the start, and perhaps a second from the far end, with all that reads them."""

    sites: Sequence[ScanSite]
    totals: Sequence[Total]
    lasts: Sequence[LastState]
    results: dict[Leaf, Result]
    derived: set[Node]  # the scans, and the nodes between them and their readers

    @property
    def sizes(self) -> dict[Label, Any]:
        return _sizes(self.sites[0])

    @property
    def operands(self) -> list[Leaf]:
        found = dict.fromkeys(leaf for total in self.totals for leaf in leaves(total.term))
        return [leaf for leaf in found if leaf not in self.results]

    @property
    def readers(self) -> list[Total | LastState]:
        return [*self.totals, *self.lasts]

    @property
    def ends(self) -> list[Node]:
        return [reader.node for reader in self.readers]

    @property
    def inputs(self) -> list[Node]:
        scanned = [node for site in self.sites for node in site.node.all_input_nodes]
        return [*scanned, *(leaf.node for leaf in self.operands)]


def labels_of(site: ScanSite) -> tuple[Label, ...]:
    numbers = itertools.count()
    return tuple(
        STEP if axis == site.axis else None if is_one(size) else next(numbers)
        for axis, size in enumerate(site.shape)
    )


def is_mirrored(site: ScanSite) -> bool:
    """Whether it is read only flipped, which is how autograd spells a scan from the far end."""
    return not site.reverse and all(
        user.target is prims.rev.default and list(user.args[1]) == [site.axis]
        for user in site.node.users
    )


def has_lanes_of(site: ScanSite, other: ScanSite) -> bool:
    ours, theirs = _sizes(site), _sizes(other)
    return ours.keys() == theirs.keys() and same_sizes([*ours.values()], [*map(theirs.get, ours)])


def readers_of(scans: Sequence[Node]) -> tuple[set[Node], list[Node]]:
    """The scans with what is lazily computed from them, and the other nodes that read those."""

    def is_lazy(node: Node) -> bool:
        moves = node.target in (aten.constant_pad_nd.default, prims.rev.default)
        return moves or (fuses(node) and _picked_axis(node) is None)

    derived = set(reached(scans, lambda node: filter(is_lazy, node.users)))
    return derived, sorted({user for node in derived for user in node.users} - derived)


def read_summed_scans(
    sites: Sequence[ScanSite], counts: Callable[[Node], bool] = lambda node: True
) -> SummedScans | None:
    """`counts` chooses among the readers, where the others will get a scan of their own."""
    dtype = accumulator_type(sites[0].outputs[0].dtype)
    if not dtype.is_floating_point or any(site.wants_positions for site in sites):
        return None
    derived, readers = readers_of([site.node for site in sites])
    reader, ends = _Reader(sites, dtype, derived), list(filter(counts, readers))
    totals = [reader.total(end) for end in ends if end.target is aten.sum.dim_IntList]
    lasts = [reader.last(end) for end in ends if end.target is not aten.sum.dim_IntList]
    if not totals or None in (*totals, *lasts):
        return None
    found = SummedScans(
        sites, [*filter(None, totals)], [*filter(None, lasts)], reader.results, derived
    )
    contexts = {context_of(node) for node in (*ends, *(site.node for site in sites))}
    later = derived.union(reached(ends, lambda node: node.users))
    return found if len(contexts) == 1 and later.isdisjoint(found.inputs) else None


class _Reader:
    def __init__(self, sites: Sequence[ScanSite], dtype: torch.dtype, derived: set[Node]) -> None:
        self.sites, self.dtype, self.derived = sites, dtype, derived
        self.outputs: dict[Node, Result] = {}
        for index, site in enumerate(sites):
            if site.function or isinstance(value(site.node), list | tuple):
                picks = (user for user in site.node.users if user.target is operator.getitem)
                self.outputs |= {user: Result(index, user.args[1]) for user in picks}
            else:
                nodes = site.node.users if index and not site.reverse else [site.node]
                self.outputs |= dict.fromkeys(nodes, Result(index, 0))
        self.formulas = FormulaReader(dtype, (derived - set(self.outputs)).__contains__)
        self.results: dict[Leaf, Result] = {}

    def total(self, node: Node) -> Total | None:
        terms, given = node.args[0], arguments(node)
        if not given["dim"] or accumulator_type(value(node).dtype) != self.dtype:
            return None
        axes = self._labels(terms)
        if axes is None:
            return None
        term = self.formulas.read(Leaf(terms, axes))
        for leaf in (leaf for leaf in leaves(term) if leaf.node in self.derived):
            result, labels = self._result(leaf)
            if not result or labels != labels_of(self.sites[result.scan]):
                return None
            self.results[leaf] = result
        return Total(node, term, axes, [dim % len(axes) for dim in given["dim"]], given["keepdim"])

    def last(self, node: Node) -> LastState | None:
        axis = _picked_axis(node)
        if axis is None or (axes := self._labels(node.args[0])) is None or axes[axis] != STEP:
            return None
        source = self.formulas.read(Leaf(node.args[0], axes))
        result = self.outputs.get(source.node) if isinstance(source, Leaf) else None
        is_layout_read = any(reads_layout(user) for view in aliases(node) for user in view.users)
        if not result or result.scan or is_layout_read:
            return None
        kept = [None] * (node.target is aten.slice.Tensor)
        return LastState(node, result.number, (*axes[:axis], *kept, *axes[axis + 1 :]))

    def _labels(self, node: Node) -> tuple[Label, ...] | None:
        """Those of a derived node. An axis that the scans lack would repeat them, and has none."""
        own = tuple(None if is_one(size) else n for n, size in enumerate(value(node).shape))
        read = leaves(self.formulas.read(Leaf(node, own)))
        found = (self._result(leaf) for leaf in read if leaf.node in self.derived)
        result, labels = next(found, (None, ()))
        if not result:
            return None
        ours = dict(zip(labels, labels_of(self.sites[result.scan]), strict=True)) | {None: None}
        return tuple(map(ours.get, own)) if {*own, None} == ours.keys() else None

    def _result(self, leaf: Leaf) -> tuple[Result | None, tuple[Label, ...]]:
        """What the leaf is, and its labels along the axes of that scan."""
        axis, fill = _shifted_axis(leaf.node), None
        if axis is not None:
            pad, along = leaf.node.args[0], leaf.labels[axis]
            source = self.formulas.read(Leaf(pad.args[0], leaf.labels))
            if not isinstance(source, Leaf):
                return None, ()
            leaf, fill = source, float(arguments(pad)["value"])
        result = self.outputs.get(leaf.node)
        if not result or accumulator_type(value(leaf.node).dtype) != self.dtype:
            return None, ()
        if fill is not None and (result.scan or leaf.labels[self.sites[0].axis] != along):
            return None, ()
        return result._replace(fill=fill), leaf.labels


def _sizes(site: ScanSite) -> dict[Label, Any]:
    pairs = zip(labels_of(site), site.shape, strict=True)
    return {label: size for label, size in pairs if label is not None}


def _picked_axis(node: Node) -> int | None:
    """The axis along which the node takes only the last element."""
    if node.target not in (aten.select.int, aten.slice.Tensor):
        return None
    given, source = arguments(node), value(node.args[0])
    axis, start = given["dim"] % source.ndim, value(given.get("index", given.get("start")) or 0)
    is_last = same_sizes([start], [-1]) or same_sizes([start], [source.size(axis) - 1])
    is_single = node.target is aten.select.int or is_one(value(node).size(axis))
    return axis if is_last and is_single and not is_one(source.size(axis)) else None


def _shifted_axis(node: Node) -> int | None:
    """The axis along which the node moves a tensor one step on, as `library.shifted` does."""
    if node.target is not aten.slice.Tensor:
        return None
    given, pad, result = arguments(node), node.args[0], value(node)
    if pad.target is not aten.constant_pad_nd.default or given["start"] or given["step"] != 1:
        return None
    axis = given["dim"] % result.ndim
    is_one_step = list(pad.args[1]) == library.one_step_padding(result.ndim, axis, at_end=False)
    is_whole = same_sizes(result.shape, value(pad.args[0]).shape)
    is_fixed = isinstance(arguments(pad)["value"], int | float)
    return axis if is_one_step and is_whole and is_fixed else None
