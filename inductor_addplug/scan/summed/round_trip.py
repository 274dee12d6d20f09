"""A scan, another from the far end, and all the sums of their states, in one launch."""

from typing import Any, NamedTuple

import sympy
from torch._inductor import ir, lowering

from ...graph.nodes import value
from ...graph.shapes import size_hint
from ...hardware.tiles import Config, ceil_pow2
from ...inductor.arithmetic import monoid_functions
from ...inductor.buffers import emit, pointwise, reader
from ...inductor.launch import Decision, Launch, Producer, dense_layout
from ...inductor.retarget import Lowered
from ...inductor.sizes import Expr, ceil_div, product, ravel, unravel
from ...sites.formulas import Label
from ...sites.scan import carried_outputs
from ...sites.summed_scans import STEP, SummedScans, Total
from .merging import Steps
from .plan import CHUNK_STEPS


class TileAxes(NamedTuple):
    """A program takes a block of `inner`, and all of `slot`."""

    inner: Label
    slot: Label


def tile_axes(summed: SummedScans) -> TileAxes | None:
    """There are none if this launch cannot serve, or if a partial sum would not shrink."""
    sizes = {label: size for label, size in summed.sizes.items() if label != STEP}
    fixed = [label for label, size in sizes.items() if isinstance(size, int)]
    if summed.lasts or len(sizes) < 2 or not fixed:
        return None
    slot = fixed[-1]
    inner = max(sizes.keys() - {slot}, key=lambda label: (size_hint(sizes[label]), label))
    shrinks = all(total.summed & {STEP, inner, slot} for total in summed.totals)
    return TileAxes(inner, slot) if shrinks else None


def lower_round_trip(
    summed: SummedScans, axes: TileAxes, tiles: list[Config], lowered: Lowered
) -> list[ir.TensorBox]:
    steps, lanes, slots = Steps(summed, lowered), tiles[0]["LANES"], summed.sizes[axes.slot]
    rest = {label: size for label, size in steps.sizes.items() if label not in (STEP, *axes)}
    outers, length, inners = product(rest.values()), steps.sizes[STEP], steps.sizes[axes.inner]
    blocks, chunks = ceil_div(inners, lanes), ceil_div(length, CHUNK_STEPS)
    extents, (forward, backward) = [outers, length, inners, slots], steps.monoids

    def point(outer: Expr, *at: Expr) -> dict[Label, Expr]:
        places = *unravel(outer, list(rest.values())), *at
        return dict(zip((*rest, STEP, *axes), places, strict=True))

    def partial_sizes(total: Total) -> dict[Label, Expr]:
        """A program sums along these three axes as far as it can."""
        whole = zip((STEP, *axes), extents[1:], (1, blocks, 1), strict=True)
        return rest | {a: sympy.sympify(few if a in total.summed else n) for a, n, few in whole}

    def flat(dtype: Any, sizes: Any) -> ir.Layout:
        return dense_layout(steps.device, dtype, [product(sizes)])

    carried = carried_outputs(summed.sites[0], (r.number for r in steps.results if not r.scan))
    cells = lanes * ceil_pow2(slots)
    partials = [flat(steps.dtype, partial_sizes(total).values()) for total in summed.totals]
    checkpoints = {n: flat(forward.dtypes[n], [outers, blocks, chunks, cells]) for n in carried}
    reason = "its states are recomputed chunk by chunk and summed, and never stored"
    launch = Launch(
        "round_trip",
        configs=lambda _: tiles,
        grid=lambda _: outers * blocks,
        sizes=dict(zip(("outers", "length", "inners", "slots"), extents, strict=True))
        | {"SLOTS": ceil_pow2(slots)},
        options={
            "dtypes": forward.dtypes,
            "back_count": len(backward.dtypes),
            "lagged": summed.sites[1].lagged,
            "carried": carried,
            "results": steps.results,
            "operand_count": len(summed.operands),
            "totals": [[axis in total.summed for axis in (STEP, *axes)] for total in summed.totals],
            "sum_type": steps.dtype,
            "depth": CHUNK_STEPS,
            "fixed_length": length.is_number,
            "fixed_inners": inners.is_number,
        },
        producers={
            "inputs": Producer(lambda *at: steps.scanned(0, point(*at)), extents, *forward.dtypes),
            "values": Producer(lambda *at: steps.load(point(*at)), extents, *steps.dtypes),
        },
        functions=monoid_functions(forward)
        | {f"{name}_back": one for name, one in monoid_functions(backward).items()}
        | {"terms": steps.terms()},
        arrays={f"partial{n}": layout for n, layout in enumerate(partials)}
        | {f"checkpoints{n}": layout for n, layout in checkpoints.items()},
        decisions=[Decision(site.node, reason) for site in summed.sites],
    )
    pairs = zip(summed.totals, emit(launch, steps.device), strict=False)
    return [_finish(total, partial, partial_sizes(total)) for total, partial in pairs]


def _finish(total: Total, partial: ir.TensorBox, sizes: dict[Label, Expr]) -> ir.TensorBox:
    """Stock adds up what several programs have summed."""
    read = reader(partial)

    def load(*at: Expr) -> Any:
        return read(ravel([at[total.axes.index(label)] for label in sizes], list(sizes.values())))

    shape = [sizes.get(label, 1) for label in total.axes]
    terms = pointwise(load, shape, partial.get_dtype(), partial.get_device())
    sums = lowering.sum_(terms, total.dims, total.keepdim)
    return lowering.to_dtype(sums, value(total.node).dtype)
