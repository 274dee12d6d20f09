"""SDDMM: for each entry and head, a dot product of rows that a scatter gathers too.

It is a score of attention, or the gradient of its weight.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from ...graph.nodes import (
    FLOAT_DTYPES,
    accumulator_type,
    arguments,
    context_of,
    fuses,
    reached,
    value,
)
from ...graph.shapes import size_hint
from ...hardware.targets import Gpu
from ...hardware.tiles import Config
from ...inductor.buffers import by_row, emit, pointwise, reader
from ...inductor.launch import Decision, Launch, Producer, dense_layout
from ...inductor.retarget import Lowered, obstacle, retarget
from ...inductor.sizes import Expr, ceil_div
from ...settings import Settings
from ..hoisting import Hoister
from ..tiling import sddmm_tiles

# For each graph being lowered, the indices already checked and narrowed, by length and stream.
Hoisters = WeakKeyDictionary[Any, dict[Any, Hoister]]


def claim_sddmms(gathers: Iterable[Node], gpu: Gpu, settings: Settings) -> list[Node]:
    hoisters: Hoisters = WeakKeyDictionary()
    claimed = []
    for node in dict.fromkeys(_sums_of(gathers)):
        terms = value(node.args[0])
        entries, *between, width = terms.shape
        heads = math.prod(between)
        is_float = terms.dtype in FLOAT_DTYPES and value(node).dtype in FLOAT_DTYPES
        if is_float and isinstance(heads, int) and isinstance(width, int) and not obstacle(node):
            shape = size_hint(entries), heads, width
            if tiles := sddmm_tiles(*shape, terms.dtype.itemsize, gpu, settings):
                retarget(node, functools.partial(_lower, node, node.args[0], tiles, hoisters))
                claimed.append(node)
    return claimed


def _sums_of(gathers: Iterable[Node]) -> Iterator[Node]:
    """Sums along the last of two or three axes, into which the gathers fuse."""
    for source in reached(gathers, lambda node: filter(fuses, node.users)):
        for node in source.users:
            rank = value(source).ndim
            is_sum = node.target is torch.ops.aten.sum.dim_IntList and rank in (2, 3)
            if is_sum and arguments(node)["dim"] in ([rank - 1], [-1]):
                yield node


def _lower(
    node: Node, source: Node, tiles: list[Config], hoisters: Hoisters, lowered: Lowered
) -> ir.TensorBox:
    terms, result = lowered(source), value(node)
    (entries, *between, width), device = terms.get_size(), result.device
    count = math.prod(between)
    read, dtype = reader(terms), accumulator_type(result.dtype)

    def term(entry: Expr, head: Expr, within: Expr) -> list[Any]:
        return [ops.to_dtype(read(entry, *[head][: len(between)], within), dtype)]

    hoister = hoisters.setdefault(V.graph, defaultdict(Hoister))[entries, context_of(node)]
    # With one head, each index is read only once anyway.
    hoisted = hoister.hoist(term, [entries, count, width], device, may_launch=count > 1)
    load = (lambda entry, *column: hoisted(entry, None, *column)) if hoisted else term
    launch = Launch(
        "sddmm",
        configs=lambda _: tiles,
        grid=lambda tile: count * ceil_div(entries, tile["ROWS"]),
        sizes={"entries": entries, "head_width": width},
        producers={"term": Producer(load, [entries, count, width], dtype)},
        arrays={"sums": dense_layout(device, dtype, [count * entries])},
        decisions=[Decision(node, "a scatter shares its gather, or needs its result")],
    )
    total = by_row(emit(launch, device)[0], entries)
    return pointwise(
        lambda entry, head=0, *_: ops.to_dtype(total(head, entry), result.dtype),
        ir.convert_shape_to_inductor(result.shape),
        result.dtype,
        device,
    )
