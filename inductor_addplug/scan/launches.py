"""A planned scan as launches."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch._inductor import ir

from ..hardware.tiles import Config
from ..inductor.arithmetic import INDUCTOR, monoid_functions
from ..inductor.buffers import as_producer, emit, filled, pointwise, reader
from ..inductor.launch import Decision, Function, Launch, Pointer, Producer, Space, dense_layout
from ..inductor.sizes import Expr, ceil_div, product, unravel
from ..monoids import Monoid
from ..sites.scan import ScanSite
from .plan import CHUNK_UNIT, ScanPlan
from .states import ScanInput


class _Geometry:
    """A site's tensors as `(outer, step, inner)`.

    A site whose result is flipped runs as `flip(scan from the far end(flip(x)))`. The flips that
    the user wrote then cancel, in the producers and in the consumers.
    """

    def __init__(self, site: ScanSite) -> None:
        self.site, self.device = site, site.outputs[0].device
        self.shape = ir.convert_shape_to_inductor(site.shape)
        place = site.order.index(site.axis)
        in_memory = [self.shape[axis] for axis in site.order]
        self.before, self.after = in_memory[:place], in_memory[place + 1 :]
        self.extents = product(self.before), in_memory[place], product(self.after)

    def producer(self, value: ScanInput) -> Producer:
        def load(outer: Expr, step: Expr, inner: Expr) -> Any:
            places = *unravel(outer, self.before), self._mirror(step), *unravel(inner, self.after)
            point = dict(zip(self.site.order, places, strict=True))
            return value.load(*(point[axis] for axis in range(len(self.shape))))

        return Producer(load, self.extents, value.dtype)

    def output(self, result: ir.TensorBox) -> ir.TensorBox:
        read, axis = reader(result), self.site.axis

        def load(*point: Expr) -> Any:
            return read(*point[:axis], self._mirror(point[axis]), *point[axis + 1 :])

        if not self.site.flipped_back:
            return result
        return pointwise(load, self.shape, result.get_dtype(), self.device)

    def _mirror(self, step: Expr) -> Expr:
        return self.extents[1] - 1 - step if self.site.flipped_back else step


def launch_scan(
    plan: ScanPlan, sites: Sequence[ScanSite], monoid: Monoid, values: Sequence[ScanInput]
) -> list[ir.TensorBox]:
    geometry, site = _Geometry(sites[0]), sites[0]
    device, (outers, length, inners) = geometry.device, geometry.extents

    def grid(config: Config) -> Expr:
        if plan.packed:
            return ceil_div(outers * inners, config["LANES"])
        return outers * ceil_div(inners, config["LANES"])

    launch = Launch(
        plan.template,
        configs=plan.tiles,
        grid=grid,
        sizes={"outers": outers, "length": length, "inners": inners, "VECTOR": plan.vector},
        options={
            "dtypes": monoid.dtypes,
            "outputs": [number for number, value in enumerate(values) if value.output],
            "commutes": monoid.commutes,
            "reverse": site.flipped_back,
            "packed": plan.packed,
            "fixed_length": length.is_number,
            "chunk_unit": CHUNK_UNIT,
            "totals_only": False,
        },
        producers={"inputs": [geometry.producer(value) for value in values]},
        functions=monoid_functions(monoid) | {"combine_lagging": _lagging(monoid)},
        results=[
            dense_layout(device, v.output, geometry.shape, site.order) for v in values if v.output
        ],
        space=Space(geometry.extents, lambda *at: list(zip(at, geometry.extents, strict=True))),
        aligned=[length if inners == 1 else inners],
        decisions=[Decision(member.node, plan.reason) for member in sites],
    )
    if plan.template == "lookback":
        launch = _with_tile_status(launch, values, device)
    elif plan.template == "column_walk":
        launch = _in_chunks(launch, plan.chunks, values, device)
    return [geometry.output(result) for result in emit(launch, device)]


def _with_tile_status(launch: Launch, values: Sequence[ScanInput], device: torch.device) -> Launch:
    sizes = launch.sizes
    words = [(n, half) for n, v in enumerate(values) for half in range(v.dtype.itemsize // 4)]
    slots = ceil_div(sizes["length"], min(config["STEPS"] for config in launch.configs(0)))
    cells = 1 + len(words) * sizes["outers"] * sizes["inners"] * slots
    return replace(
        launch,
        grid=lambda config: launch.grid(config) * ceil_div(sizes["length"], config["STEPS"]),
        sizes={**sizes, "slots": slots},
        options={**launch.options, "words": words},
        updates={"tile_status": Pointer(filled(0, cells, torch.int64, device), starts_zeroed=True)},
    )


def _in_chunks(
    launch: Launch, chunks: int, values: Sequence[ScanInput], device: torch.device
) -> Launch:
    """Emits the launch that totals the chunks, if there are several. Returns the one that scans."""
    sizes, blocks = launch.sizes, launch.grid
    chunk_length = ceil_div(sizes["length"], chunks * CHUNK_UNIT) * CHUNK_UNIT
    launch = replace(
        launch,
        grid=lambda config: chunks * sympy.Max(blocks(config), 1),
        sizes={**sizes, "CHUNKS": chunks, "chunk_length": chunk_length},
    )
    if chunks == 1:
        return launch
    extents = chunks, sizes["outers"] * sizes["inners"]
    totalling = replace(
        launch,
        options={**launch.options, "totals_only": True},
        arrays={f"totals{n}": dense_layout(device, v.dtype, extents) for n, v in enumerate(values)},
        results=(),
        space=None,
        decisions=(),
    )
    totals = [as_producer(total) for total in emit(totalling, device)]
    return replace(launch, producers={**launch.producers, "chunk_totals": totals})


def _lagging(monoid: Monoid) -> Function:
    """Combines pairs of (all before the last element, the last), which makes a scan exclusive."""
    count, combine = len(monoid.dtypes), functools.partial(monoid.combine, INDUCTOR)

    def combine_lagging(*states: Any) -> tuple[Any, ...]:
        before, last, then_before, then_last = (states[i * count :][:count] for i in range(4))
        return (*combine(combine(before, last), then_before), *then_last)

    return Function(combine_lagging, monoid.dtypes * 4)
