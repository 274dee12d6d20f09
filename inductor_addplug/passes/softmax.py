"""Edge softmax, found by its structure: a maximum, and sums by the same index of the form

    sum over a row of  exp(sharpness * (score - shift)) * factors,  then times or over `outer`

where `score` is what the maximum takes. The shift and the outer factors may be any formulas of
the row's maximum and earlier sums. The divisor of a softmax is the sum with no factors. Whatever
else reads the weights still computes them from the score, the maximum and that divisor.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch._inductor import config
from torch.fx import Node

from ..graph.nodes import accumulator_type, fuses, in_backward, reached
from ..graph.shapes import is_empty, is_one, numel_hint, same_sizes
from ..hardware.targets import SECTOR_BYTES
from ..settings import Settings
from ..sites.formulas import (
    ENTRY,
    ROW,
    Apply,
    Formula,
    FormulaReader,
    Leaf,
    column_axes,
    leaves,
    result_of,
    source_of,
)
from ..sites.scatter import ScatterSite, by_destinations
from .siblings import can_delay


class Factor(NamedTuple):
    formula: Formula
    divides: bool = False


class WeightedSum(NamedTuple):
    site: ScatterSite
    sharpness: float
    shift: Formula
    inner: list[Factor]  # for each entry
    outer: list[Factor]  # for each row

    @property
    def row_operands(self) -> list[Leaf]:
        formulas = self.shift, *(factor.formula for factor in self.outer)
        return [leaf for formula in formulas for leaf in leaves(formula)]

    @property
    def operands(self) -> list[Leaf]:
        return [*self.row_operands, *(leaf for one in self.inner for leaf in leaves(one.formula))]


@dataclass(frozen=True)
class EdgeSoftmax:
    """The column axes of the maximum are the heads. Those that a sum has besides lie in a head."""

    top: ScatterSite
    score: Formula
    sums: tuple[WeightedSum, ...] = ()

    @property
    def sites(self) -> list[ScatterSite]:
        return [self.top, *(one.site for one in self.sums)]

    @property
    def nodes(self) -> list[Node]:
        return [site.node for site in self.sites]

    @property
    def widest(self) -> ScatterSite:
        return max(self.sites, key=lambda site: len(column_axes(site)))

    @property
    def inputs(self) -> list[Node]:
        """All that one pass reads."""
        operands = [*leaves(self.score), *(leaf for one in self.sums for leaf in one.operands)]
        own = (node for site in self.sites for node in (site.base, site.indices[0].node) if node)
        nodes = dict.fromkeys([*(leaf.node for leaf in operands), *own])
        return [node for node in nodes if node not in self.nodes]


def find_softmaxes(sites: Sequence[ScatterSite], settings: Settings) -> list[EdgeSoftmax]:
    # With emulated casts, the user wants every rounding of eager's.
    if config.emulate_precision_casts or settings.strategy not in (None, "Segments"):
        return []
    found: list[EdgeSoftmax] = []
    mates: dict[Node, list[Node]] = {}  # Those of one softmax will be one node.

    def derived(nodes: Sequence[Node]) -> set[Node]:
        return set(reached(nodes, lambda node: [*node.users, *mates.get(node, ())]))

    for sharing in by_destinations(filter(_is_plain, sites)):
        for number, top in enumerate(sharing):
            if top.combiner != "amax" or top.wraps or not (source := source_of(top)):
                continue
            softmax = EdgeSoftmax(top, _reader(top, lambda _: False).read(source))
            later = derived([top.node])
            for site in sharing[number + 1 :]:
                if site.node in mates or not _fits(softmax, site, settings):
                    continue
                weighted = _read_sum(softmax, site, later)
                longer = weighted and replace(softmax, sums=(*softmax.sums, weighted))
                is_acyclic = longer and not (later | derived([site.node])) & set(longer.inputs)
                if longer and is_acyclic and can_delay(top.node, site.node, later):
                    softmax, later = longer, derived(longer.nodes)
            if softmax.sums:
                mates |= dict.fromkeys(softmax.nodes, softmax.nodes)
                found.append(softmax)
    return found


def with_dot_products(softmax: EdgeSoftmax, widest_head: int) -> EdgeSoftmax:
    """Opens the sums over a head's columns in the score, where nothing else reads them."""
    site, heads, source = softmax.widest, len(column_axes(softmax.top)), softmax.score
    if len(column_axes(site)) != heads + 1 or not isinstance(source, Leaf):
        return softmax
    width = site.shape[column_axes(site)[-1]]
    if not isinstance(width, int) or width > widest_head:
        return softmax
    kept, unread = set(replace(softmax, score=0.0).inputs), set(softmax.nodes)
    for node in reversed(site.node.graph.nodes):
        if node not in kept and node.users and unread.issuperset(node.users):
            unread.add(node)
    unread -= set(softmax.nodes)

    def operands(node: Node) -> list[Node]:
        return node.all_input_nodes if node in unread and fuses(node) else []

    feeding = reached([source.node], operands)
    dots = (node for node in feeding if node.target is torch.ops.aten.sum.dim_IntList)
    above = reached(dots, lambda node: filter(fuses, node.users))
    opened = unread.intersection(feeding, above)
    score = _reader(site, opened.__contains__)._replace(summed=heads).read(source)
    return replace(softmax, score=score)


def _reader(site: ScatterSite, opens: Callable[[Node], bool]) -> FormulaReader:
    return FormulaReader(accumulator_type(site.output.dtype), opens, site)


def _is_plain(site: ScatterSite) -> bool:
    is_whole = not (site.bag or site.fetches or site.unchecked) and site.alpha == 1
    is_sized = not is_empty([*site.shape, *site.iteration_shape]) and not is_one(site.row_count)
    is_float = site.output.is_floating_point() and isinstance(site.source, Node)
    return site.is_flat and is_whole and is_sized and is_float and not in_backward(site.node)


def _fits(softmax: EdgeSoftmax, site: ScatterSite, settings: Settings) -> bool:
    """Whether it is a sum with the softmax's heads, and with as many columns in each as others."""
    ours, heads, widest = (
        [one.shape[axis] for axis in column_axes(one)]
        for one in (site, softmax.top, softmax.widest)
    )
    types = {accumulator_type(one.output.dtype) for one in (site, softmax.top)}
    if site.combiner != "sum" or len(types) > 1 or not same_sizes(ours[: len(heads)], heads):
        return False
    if same_sizes(ours, widest):  # One tile then serves both results, so they must lie alike.
        return _place_of_rows(site) == _place_of_rows(softmax.widest)
    if len(ours) == len(heads):
        return True
    head_bytes = numel_hint(ours[len(heads) :]) * site.output.dtype.itemsize
    # A tile stays inside one head, so a narrower one would waste part of each sector.
    is_wide = not heads or head_bytes >= SECTOR_BYTES or settings.takes_all
    return is_wide and len(widest) == len(heads)


def _place_of_rows(site: ScatterSite) -> int:
    return [axis for axis in site.order if not is_one(site.shape[axis])].index(site.rows[0])


def _read_sum(softmax: EdgeSoftmax, site: ScatterSite, later: set[Node]) -> WeightedSum | None:
    """`later` holds all that is derived from the softmax's results so far."""
    if site.base in later or not (source := source_of(site)):
        return None
    own, results = set(softmax.nodes), list(map(result_of, softmax.sites))
    message = _reader(site, lambda node: node in later and node not in own).read(source)
    inner, outer, others = (list[Factor]() for _ in range(3))
    for factor in _factors(message):
        operands = list(leaves(factor.formula))
        if any(leaf.node in later and leaf not in results for leaf in operands):
            return None
        labels = {label for leaf in operands for label in leaf.labels}
        (inner if ROW not in labels else others if ENTRY in labels else outer).append(factor)
    match others:
        case [Factor(Apply("exp", (exponent,)), False)]:
            if not (parts := _read_exponent(exponent, softmax.score)):
                return None
            # One running maximum rescales all the sums, and so they must be equally sharp.
            if all(one.sharpness == parts[0] for one in softmax.sums):
                return WeightedSum(site, *parts, inner, outer)
    return None


def _read_exponent(exponent: Formula, score: Formula) -> tuple[float, Formula] | None:
    """Its sharpness and its shift."""
    factors = list(_factors(exponent))
    numbers = [(n, divides) for n, divides in factors if isinstance(n, float) and n != 0]
    sharpness = math.prod(1 / number if divides else number for number, divides in numbers)
    match [factor for factor in factors if factor not in numbers]:
        case [Factor(Apply("sub", (first, shift)), False)] if first == score:
            pass
        case [Factor(Apply("add", pair), False)] if score in pair:
            shift = Apply("neg", (pair[pair[0] == score],))
        case _:
            return None
    is_by_row = all(ENTRY not in leaf.labels for leaf in leaves(shift))
    return (sharpness, shift) if is_by_row and 0 < sharpness < math.inf else None


def _factors(formula: Formula, divides: bool = False) -> Iterator[Factor]:
    match formula:
        case Apply("mul" | "truediv" as op, (left, right)):
            yield from _factors(left, divides)
            yield from _factors(right, divides != (op == "truediv"))
        case Apply("reciprocal", (operand,)):
            yield from _factors(operand, not divides)
        case Apply("neg", (operand,)):
            yield from (Factor(-1.0), *_factors(operand, divides))
        case _:
            yield Factor(formula, divides)
