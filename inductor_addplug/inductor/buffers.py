"""A launch as a node of Inductor's IR, with the dependencies that keep scheduling safe."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import dependencies, ir, lowering
from torch._inductor.virtualized import V, ops
from torch.utils._ordered_set import OrderedSet

from .gates import OPEN, Gate, if_open
from .launch import Launch, Producer, dense_layout
from .sizes import Expr, ceil_div, product

_CELLWISE_TILE = 1024

stable_sort = lowering.fallback_handler(torch.ops.aten.sort.stable, add_to_fallback_set=False)


class _FurtherOutput(ir.InputsKernel):
    """Not an operation of its own; the base class only makes Inductor see it as stored."""

    def __init__(self, layout: ir.Layout, writer: "LaunchBuffer") -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.writer = writer
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> "LaunchBuffer":
        return self.writer

    def get_operation_name(self) -> str:
        return self.writer.get_operation_name()

    def should_allocate(self) -> bool:
        return True


class LaunchBuffer(ir.TemplateBuffer):
    """The operation, which Inductor requires to be its own first output too."""

    is_idle = False  # Only calls of other sizes launch it. That is known once it is written.

    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.launch = launch
        layouts = [*launch.results, *launch.arrays.values()]
        super().__init__(layouts[0] if layouts else ir.NoneLayout(device=device), [], None)
        self.stored = [
            _FurtherOutput(layout, self) if i else self for i, layout in enumerate(layouts)
        ]
        self.results = self.stored[: len(launch.results)]
        self.arrays = dict(zip(launch.arrays, self.stored[len(launch.results) :], strict=True))
        updated = {pointer.tensor.get_name(): pointer.tensor for pointer in launch.all_updates}
        self.updates = [
            ir.MutationOutput(ir.NoneLayout(device=device), tensor, self)
            for tensor in updated.values()
        ]

    def postpone_as(self, launch: Launch) -> bool:
        """Becomes a launch with more arrays, at the graph's present end, if that is safe."""
        operations, own = V.graph.operations, {out.get_name() for out in self.get_outputs()}
        position = next(n for n, operation in enumerate(operations) if operation is self)
        reads = (name for producer in launch.all_producers for name in producer.reads)
        if own.intersection(reads) or any(
            own.intersection(later.get_read_names())
            or any(output.get_mutation_names() for output in later.get_outputs())
            for later in operations[position + 1 :]
        ):
            return False
        for name in launch.arrays:
            if name not in self.arrays:
                self.arrays[name] = _FurtherOutput(launch.arrays[name], self)
                self.stored.append(self.arrays[name])
        self.launch = launch
        operations.append(operations.pop(position))
        return True

    def get_outputs(self) -> list[ir.Buffer]:
        return [*(self.stored or [self]), *self.updates]

    def should_allocate(self) -> bool:
        return bool(self.stored)

    def get_size(self) -> Sequence[Expr]:
        return super().get_size() if self.stored else []

    def get_read_names(self) -> OrderedSet[str]:
        names = OrderedSet(name for p in self.launch.all_producers for name in p.reads)
        return names | OrderedSet(p.tensor.get_name() for p in self.launch.all_updates)

    def extract_read_writes(self, normalize: bool = False) -> dependencies.ReadWrites:
        def store_results(index: Sequence[Expr]) -> None:
            for result in self.results:
                ops.store(result.get_name(), index[0], "value")

        numel = V.graph.sizevars.simplify(product(self.get_size()))
        deps = dependencies.extract_read_writes(store_results, [numel], normalize=normalize)
        # The template picks its own order for all else, so none of it may be matched by index.
        arrays = OrderedSet(dependencies.StarDep(a.get_name()) for a in self.arrays.values())
        reads = OrderedSet(dependencies.StarDep(name) for name in self.get_read_names())
        return dataclasses.replace(deps, reads=reads, writes=deps.writes | arrays)

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        variants = self.launch.variants
        expressions = [size for one in variants for size in one.sizes.values()]
        expressions += [size for one in variants for size in one.when.free_symbols]
        for buffer in self.stored:
            expressions += buffer.get_size()
        used: OrderedSet[sympy.Symbol] = OrderedSet()
        for expression in expressions:
            used |= ir.get_free_symbols(expression, unbacked_only)
        for producer in self.launch.all_producers:
            used |= body_symbols(producer.body, unbacked_only)
        return used


def body_symbols(body: Any, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
    """The size symbols that a traced body mentions."""
    expressions = [
        *body.indexing_exprs.values(),
        *body.var_ranges.values(),
        *body.indirect_var_ranges.values(),
    ]
    symbols = OrderedSet(s for e in expressions for s in ir.get_free_symbols(e, unbacked_only))
    return symbols - OrderedSet([*body.var_ranges, *body.indirect_vars])


def emit(launch: Launch, device: torch.device) -> list[ir.TensorBox]:
    """Add the launch to the graph. Returns its results, then its arrays."""
    return [ir.TensorBox.create(buffer) for buffer in LaunchBuffer(launch, device).stored]


def pointwise(
    load: Callable[..., Any], extents: Sequence[Expr], dtype: torch.dtype, device: torch.device
) -> ir.TensorBox:
    """A lazy tensor, for stock to fuse or store."""
    ranges = [sympy.sympify(extent) for extent in extents]
    return ir.Pointwise.create(
        device=device, dtype=dtype, inner_fn=lambda index: load(*index), ranges=ranges
    )


def counting(count: Expr, device: torch.device) -> ir.TensorBox:
    """A lazy `arange`."""
    return pointwise(lambda at: ops.index_expr(at, torch.int64), [count], torch.int64, device)


def stored(tensor: ir.TensorBox, layout: ir.FixedLayout | None = None) -> ir.TensorBox:
    """Store a fresh lazy tensor, contiguously unless a layout is given."""
    tensor.realize()
    buffer = tensor.data.data
    buffer.layout = layout or buffer.layout.as_fixed()
    return tensor


def filled(
    value: Any, count: Expr, dtype: torch.dtype, device: torch.device, when: Gate = OPEN
) -> ir.TensorBox:
    """A workspace that is filled anew at every call for which the gate is open."""
    if when is OPEN:
        return stored(pointwise(lambda _: ops.constant(value, dtype), [count], dtype, device))
    return stored_when(
        Producer(lambda *_: ops.constant(value, dtype), [count, 1], dtype), device, when
    )


def cellwise(values: Producer, **fields: Any) -> Launch:
    """Hands values by row and column to the consumers, the array `cells` or the update `table`."""
    rows, width = values.extents
    return Launch(
        "cellwise",
        configs=lambda _: [{"TILE": _CELLWISE_TILE, "num_warps": 4}],
        grid=lambda tile: ceil_div(rows * width, tile["TILE"]),
        sizes={"rows": rows, "width": width},
        options={"count": len(values.dtypes), "stores": "arrays" in fields},
        producers={"values": values},
        **fields,
    )


def stored_when(values: Producer, device: torch.device, when: Gate) -> ir.TensorBox:
    """The rows, one after another. Where the gate is shut, they take no launch and no memory."""
    layout = dense_layout(device, values.dtypes[0], [if_open(when, product(values.extents))])
    return emit(cellwise(values, arrays={"cells": layout}, when=when), device)[0]


def reader(tensor: ir.IRNode) -> Callable[..., Any]:
    """The tensor's loader, taking one argument for each coordinate."""
    load = tensor.make_loader()
    return lambda *index: load([sympy.sympify(at) for at in index])


def by_row(flat: ir.IRNode, width: Expr) -> Callable[[Expr, Expr], Any]:
    """A loader that takes a 1-D tensor for rows of `width` columns."""
    load = reader(flat)
    return lambda row, column: load(row * width + column)


def as_producer(tensor: ir.IRNode) -> Producer:
    return Producer(reader(tensor), tensor.get_size(), tensor.get_dtype())
