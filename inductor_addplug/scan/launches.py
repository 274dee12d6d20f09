"""A planned scan as launches."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._inductor import ir

from ..hardware.tiles import Config
from ..inductor.arithmetic import INDUCTOR, monoid_functions
from ..inductor.buffers import emit, filled, pointwise, reader
from ..inductor.gates import OPEN, SHUT, Gate, if_open, in_order
from ..inductor.launch import (
    Decision,
    Function,
    Launch,
    Pointer,
    Producer,
    Space,
    dense_layout,
    first_of,
)
from ..inductor.sizes import Expr, ceil_div, product, unravel
from ..monoids import Monoid
from ..sites.scan import ScanSite
from .plan import ScanPlan
from .states import ScanInput
from .tiling import HEAVIEST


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
    plans: Sequence[ScanPlan],
    sites: Sequence[ScanSite],
    monoid: Monoid,
    values: Sequence[ScanInput],
) -> list[ir.TensorBox]:
    geometry, site = _Geometry(sites[0]), sites[0]
    device, (outers, length, inners) = geometry.device, geometry.extents
    inputs = [geometry.producer(value) for value in values]

    def variant(plan: ScanPlan, when: Gate) -> Launch:
        tiling = plan.tiling

        def blocks(config: Config) -> Expr:
            if tiling.packed:
                return ceil_div(outers * inners, config["LANES"])
            return outers * ceil_div(inners, config["LANES"])

        launch = Launch(
            plan.template,
            configs=tiling.tiles,
            grid=blocks,
            sizes={"outers": outers, "length": length, "inners": inners, "VECTOR": tiling.vector},
            options={
                "dtypes": monoid.dtypes,
                "outputs": [number for number, value in enumerate(values) if value.output],
                "commutes": monoid.commutes,
                "reverse": site.flipped_back,
                "in_strips": tiling.in_strips,
                "packed": tiling.packed,
                "fixed_length": length.is_number,
            },
            producers={"inputs": inputs},
            functions=monoid_functions(monoid) | {"combine_lagging": _lagging(monoid)},
            results=[
                dense_layout(device, v.output, geometry.shape, site.order)
                for v in values
                if v.output
            ],
            space=Space(geometry.extents, lambda *at: list(zip(at, geometry.extents, strict=True))),
            aligned=[length if inners == 1 else inners],
            decisions=[Decision(member.node, plan.reason) for member in sites],
            when=when,
        )
        return _looking_back(launch, values, device) if plan.template == "lookback" else launch

    variants = []
    for plan in plans:
        when = in_order(
            [(plan.most_lanes, outers * inners), (length, plan.shortest), (plan.longest, length)]
        )
        variants += [] if when is SHUT else [variant(plan, when)]
        if when is OPEN:
            break
    results = emit(first_of(variants), device)[: len(variants[0].results)]
    return list(map(geometry.output, results))


def _looking_back(launch: Launch, values: Sequence[ScanInput], device: torch.device) -> Launch:
    words = [(n, half) for n, v in enumerate(values) for half in range(v.dtype.itemsize // 4)]
    # The consumers are not known yet, and the more they load the smaller is a tile.
    tiles = [*launch.configs(0), *launch.configs(HEAVIEST)]
    widest = max(tiles, key=lambda tile: tile["LANES"])
    slots = ceil_div(launch.sizes["length"], min(tile["STEPS"] for tile in tiles))
    plane = launch.grid(widest) * widest["LANES"] * slots
    status = filled(0, 1 + len(words) * plane, torch.int64, device, launch.when)
    carries = {
        f"carries{number}": dense_layout(device, value.dtype, [if_open(launch.when, plane)])
        for number, value in enumerate(values)
    }
    return replace(
        launch,
        arrays=carries if launch.options["in_strips"] else {},
        grid=lambda config: launch.grid(config) * ceil_div(launch.sizes["length"], config["STEPS"]),
        sizes={**launch.sizes, "plane": plane},
        options={**launch.options, "words": words},
        updates={"tile_status": Pointer(status, starts_zeroed=True)},
    )


def _lagging(monoid: Monoid) -> Function:
    """Combines pairs of (all before the last element, the last), which makes a scan exclusive."""
    count, combine = len(monoid.dtypes), functools.partial(monoid.combine, INDUCTOR)

    def combine_lagging(*states: Any) -> tuple[Any, ...]:
        before, last, then_before, then_last = (states[i * count :][:count] for i in range(4))
        return (*combine(combine(before, last), then_before), *then_last)

    return Function(combine_lagging, monoid.dtypes * 4)
