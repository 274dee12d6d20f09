"""A scan, the sum of its states and its last state, in one launch."""

from typing import Any

from torch._inductor import ir, lowering

from ...graph.nodes import aliases, has_gaps, value
from ...graph.shapes import memory_order
from ...hardware.tiles import Config, ceil_pow2
from ...inductor.arithmetic import monoid_functions
from ...inductor.buffers import emit, pointwise, reader
from ...inductor.launch import Decision, Launch, Producer, Space, dense_layout
from ...inductor.retarget import Lowered
from ...inductor.sizes import Expr, ceil_div, product, ravel, unravel
from ...sites.formulas import Label
from ...sites.summed_scans import STEP, LastState, SummedScans
from .merging import Steps
from .plan import WALK_DEPTH


def slot_label(summed: SummedScans) -> Label:
    """The one axis that is summed, if this launch can serve."""
    axes = [label for total in summed.totals for label in total.summed]
    is_plain = len(summed.totals) == 1 and all(r.fill is None for r in summed.results.values())
    if not is_plain or len(axes) != 1 or axes[0] == STEP:
        return None
    return axes[0] if isinstance(summed.sizes[axes[0]], int) else None


def lower_walk(summed: SummedScans, tiles: list[Config], lowered: Lowered) -> list[ir.TensorBox]:
    steps, (total,), slot = Steps(summed, lowered), summed.totals, slot_label(summed)
    result, slots = value(total.node), summed.sizes[slot]
    shape, order = ir.convert_shape_to_inductor(result.shape), memory_order(result)
    in_memory = [total.labels[axis] for axis in order]
    sizes, place = [shape[axis] for axis in order], in_memory.index(STEP)
    before, length, after = sizes[:place], sizes[place], sizes[place + 1 :]
    extents, monoid = [product(before), length, product(after)], steps.monoids[0]

    def load(outer: Expr, step: Expr, inner: Expr, at: Expr) -> list[Any]:
        point = *unravel(outer, before), step, *unravel(inner, after)
        return steps.load(dict(zip(in_memory, point, strict=True)) | {slot: at})

    lasts = sorted({last.number for last in summed.lasts})
    last_labels = [label for label in (*in_memory, slot) if label not in (STEP, None)]
    last_sizes = [steps.sizes[label] for label in last_labels]
    last_layout = dense_layout(result.device, steps.dtype, [product(last_sizes)])
    launch = Launch(
        "summed_walk",
        configs=lambda _: tiles,
        grid=lambda tile: ceil_div(extents[0] * extents[2], tile["LANES"]),
        sizes=dict(zip(("outers", "length", "inners"), extents, strict=True))
        | {"slots": slots, "SLOTS": ceil_pow2(slots)},
        options={
            "dtypes": monoid.dtypes,
            "results": [one.number for one in steps.results],
            "lasts": lasts,
            "operand_count": len(summed.operands),
            "sum_type": steps.dtype,
            "depth": WALK_DEPTH,
            "group": min(ceil_pow2(slots), WALK_DEPTH),
            "fixed_length": length.is_number,
            "fixed_lanes": (extents[0] * extents[2]).is_number,
        },
        producers={"values": Producer(load, [*extents, slots], *steps.dtypes)},
        functions=monoid_functions(monoid) | {"terms": steps.terms()},
        arrays={f"last{number}": last_layout for number in lasts},
        results=[dense_layout(result.device, result.dtype, shape, order)],
        space=Space(extents, lambda *at: list(zip(at, extents, strict=True))),
        decisions=[Decision(summed.sites[0].node, "its states are summed, and never stored")],
    )
    sums, *states = emit(launch, result.device)

    def last_state(last: LastState) -> ir.TensorBox:
        fake, read = value(last.node), reader(states[lasts.index(last.number)])

        def load(*at: Expr) -> Any:
            return read(ravel([at[last.labels.index(label)] for label in last_labels], last_sizes))

        sizes = ir.convert_shape_to_inductor(fake.shape)
        state = lowering.to_dtype(pointwise(load, sizes, steps.dtype, fake.device), fake.dtype)
        is_returned = any(user.op == "output" for one in aliases(last.node) for user in one.users)
        if is_returned and has_gaps(last.node):  # The caller sees the strides of all the states.
            return ir.ExternKernel.require_exact_strides(state, fake.stride())
        return state

    return [sums, *map(last_state, summed.lasts)]
