"""What a lowering says about one kernel: its template, and all that the template may name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from unittest.mock import patch

import sympy
import torch
from torch._inductor import dependencies, ir
from torch._inductor.loop_body import LoopBody
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..hardware.tiles import Config
from .gates import OPEN, Gate
from .sizes import Expr, MixedRadixIndex, product

Eviction = Literal["evict_first", "evict_last"]


def freeze_reads(load: Callable[..., Any], extents: Sequence[Expr]) -> list[str]:
    """Fix the layouts of the buffers that `load` reads, so that its addresses are final."""
    with patch.object(ir.FlexibleLayout, "allow_indexing", True):
        reads = dependencies.extract_read_writes(lambda index: load(*index), list(extents)).reads
    names = list(dict.fromkeys(read.name for read in reads))
    for name in names:
        buffer = V.graph.try_get_buffer(name)
        if isinstance(buffer, ir.ComputedBuffer):
            buffer.decide_layout()
        elif isinstance(buffer, ir.Buffer):
            buffer.freeze_layout()
    return names


class Producer:
    """A prologue: `load(*coordinates)` is inlined wherever the template reads it.

    With several types, `load` gives a list of values, which share their work. `points` counts
    the places at which it can be read, where one coordinate follows from another.
    """

    def __init__(
        self,
        load: Callable[..., Any],
        extents: Sequence[Expr],
        *dtypes: torch.dtype,
        points: Expr = None,
    ) -> None:
        self.extents, self.dtypes = [sympy.sympify(extent) for extent in extents], dtypes
        self.points = product(self.extents) if points is None else points
        self.reads = freeze_reads(load, self.extents)
        (index,), ranges = dependencies.index_vars_no_squeeze(self.extents, prefix="q")
        self.body = LoopBody(lambda at: load(*at), [index], ranges, index, [])


@dataclass(frozen=True)
class Function:
    """A pointwise function of values, emitted as a Triton helper."""

    compute: Callable[..., Any]
    dtypes: Sequence[torch.dtype]


@dataclass(frozen=True)
class Pointer:
    """An existing tensor that the kernel updates; `offset` turns coordinates into an address."""

    tensor: ir.IRNode
    offset: Callable[..., Expr] | None = None
    starts_zeroed: bool = False


@dataclass(frozen=True)
class Space:
    """The coordinates at which a template hands results to their consumers."""

    extents: Sequence[Expr]
    position: Callable[..., MixedRadixIndex]  # the same place, as a position in the results' memory
    # For a template that gives other coordinates than these: turns the former into the latter.
    resolve: Callable[..., Sequence[Expr]] | None = None


@dataclass(frozen=True)
class Decision:
    """A site that this kernel completes, and why it is ours."""

    node: Node
    reason: str


@dataclass(frozen=True)
class Launch:
    template: str
    # The tiles to tune over, given the bytes that the fused kernel loads for each element.
    configs: Callable[[int], list[Config]]
    grid: Callable[[Config], Expr]
    sizes: Mapping[str, Expr]
    options: Mapping[str, Any] = field(default_factory=dict)
    # Numbers that each call passes, so that launches which differ only in them share a kernel.
    scalars: Mapping[str, int] = field(default_factory=dict)
    # Each is a `Producer`, or a list of them to any depth.
    producers: Mapping[str, Any] = field(default_factory=dict)
    functions: Mapping[str, Function] = field(default_factory=dict)
    updates: Mapping[str, Pointer] = field(default_factory=dict)
    # New buffers. The template writes `arrays` itself, and hands `results` to `consume`.
    arrays: Mapping[str, ir.Layout] = field(default_factory=dict)
    results: Sequence[ir.Layout] = ()
    space: Space | None = None
    # Sizes whose divisibility decides whether accesses vectorise.
    aligned: Sequence[Expr] = ()
    decisions: Sequence[Decision] = ()
    # When the cache should let go of what is loaded from a buffer, and of what is stored.
    load_eviction: Callable[[str], Eviction | None] = lambda name: None
    store_eviction: Eviction | None = None
    most_registers: int | None = None  # of a thread, where the grid should be resident at once
    yields_to_stock: bool = False  # Tuning may run stock's kernel for the same nodes instead.
    # Where this is shut, `otherwise` runs on the same buffers, if there is one.
    when: Gate = OPEN
    otherwise: "Launch | None" = None

    @property
    def variants(self) -> list["Launch"]:
        return [self, *(self.otherwise.variants if self.otherwise else ())]

    @property
    def all_producers(self) -> list[Producer]:
        return list(tree_leaves([dict(variant.producers) for variant in self.variants]))

    @property
    def all_updates(self) -> list[Pointer]:
        return [pointer for variant in self.variants for pointer in variant.updates.values()]


def first_of(variants: Sequence[Launch]) -> Launch:
    """One launch, which runs as the first whose gate is open. The first names all new buffers."""
    first, *rest = variants
    return replace(first, otherwise=first_of(rest) if rest else None)


def dense_layout(
    device: torch.device,
    dtype: torch.dtype,
    extents: Sequence[Expr],
    order: Sequence[int] | None = None,
) -> ir.FixedLayout:
    """A layout with no gaps, whose axes lie in memory in the given order, the slowest first."""
    size = [sympy.sympify(extent) for extent in extents]
    fastest_first = list(reversed(range(len(size)) if order is None else order))
    return ir.FixedLayout(device, dtype, size, ir.FlexibleLayout.fill_ordered(size, fastest_first))
