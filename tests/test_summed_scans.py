"""Scans whose states are summed along a short axis, and never stored."""

from dataclasses import replace

import pytest
import torch
from support.bounds import checked_accesses
from support.harness import FORCE, check, compare, plugged, rand

from inductor_addplug import ops
from inductor_addplug.hardware.targets import H100
from inductor_addplug.scan.problem import ScanProblem
from inductor_addplug.scan.summed.plan import walk_tiles
from inductor_addplug.settings import Settings

SCANS = {
    "recurrence": lambda gate, x: ops.linear_recurrence(gate, x, 1),
    "function": lambda gate, x: ops.scan(
        (gate, x), 1, lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])
    )[1],
    "cumsum": lambda gate, x: (gate * x).cumsum(1),
}


def selective(scan):
    def fn(x, step, rate, write, read):
        gate = (step.abs()[..., None] * -rate.abs()).exp()
        states = scan(gate, x[..., None] * write[:, :, None])
        return (states * read[:, :, None]).sum(-1) + x

    return fn


def layer(batch=2, steps=21, width=3, states=16, dtype=torch.float32):
    rows, columns = (batch, steps, width), (batch, steps, states)
    return [rand(*shape, dtype=dtype) for shape in (rows, rows, (width, states), columns, columns)]


@pytest.mark.parametrize("name, states", [("recurrence", 16), ("function", 5), ("cumsum", 40)])
def test_a_selective_scan_is_one_launch(name, states):
    with checked_accesses():
        run = check(selective(SCANS[name]), *layer(states=states), runs="summed_walk", slack=4)
    assert len(run.kernels) == 1 and f"(2, 21, 3, {states})" not in run.code


def test_half_precision_accumulates_in_float32():
    check(selective(SCANS["recurrence"]), *layer(dtype=torch.bfloat16), runs="summed_walk", slack=2)


def test_one_graph_serves_every_length():
    fn = selective(SCANS["recurrence"])
    compiled, args = plugged(fn), layer()
    check(fn, *args, runs="summed_walk", slack=4)
    assert "summed_walk" in compare(compiled, fn, layer(steps=35), slack=4).templates
    assert not compare(compiled, fn, layer(steps=2), slack=4).code


def test_time_may_be_the_fastest_axis_and_the_sum_any_other():
    def fn(x, weight):
        return (x.cumsum(2).transpose(0, 1).tanh() * weight).sum(1, keepdim=True)

    check(fn, rand(4, 3, 19), rand(4, 19), runs="summed_walk", slack=4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_with_vectors_is_such_a_sum(dtype):
    def fn(gate, x, read):
        states = ops.linear_recurrence(gate.float().sigmoid(), x.float(), 2)
        return states.transpose(1, 2).to(read.dtype) @ read.unsqueeze(-1)

    def by_float64(gate, x, read):
        return ops.linear_recurrence(gate.sigmoid(), x, 2).transpose(1, 2) @ read.unsqueeze(-1)

    args = [rand(*shape, dtype=dtype) for shape in ((2, 3, 19, 8), (2, 3, 19, 8), (2, 19, 8))]
    run = compare(plugged(fn, options=FORCE | {"shape_padding": False}), by_float64, args, slack=4)
    assert "summed_walk" in run.templates and "bmm(" not in run.code


@pytest.mark.parametrize("axis", [1, 2], ids=["many steps", "one step"])
def test_another_scan_may_read_that_product(axis):
    def fn(x, read):
        return torch.bmm(x.cumsum(1), read).cumsum(axis)

    args = rand(3, 19, 8), rand(3, 8, 1)
    run = compare(plugged(fn, options=FORCE | {"shape_padding": False}), fn, args, slack=4)
    assert "summed_walk" in run.templates and "bmm(" not in run.code


@pytest.mark.parametrize(
    "changes, is_taken",
    [({}, True), ({"inner": 1024}, False), ({"length": 4}, False), ({"innermost": 512}, False)],
)
def test_only_many_long_lanes_with_their_states_side_by_side_are_taken(changes, is_taken):
    problem = ScanProblem(outer=4, length=512, inner=16 * 1024, itemsize=4, innermost=16)
    assert bool(walk_tiles(replace(problem, **changes), 16, H100, Settings())) == is_taken


LAST_STATES = {
    "returned": lambda h: h[:, -1],
    "kept as an axis": lambda h: h[:, -1:].sin(),
    "transposed and converted": lambda h: h.permute(3, 0, 2, 1)[..., h.size(1) - 1].half(),
}


@pytest.mark.parametrize("name", LAST_STATES)
def test_the_last_state_comes_from_the_same_launch(name):
    def fn(gate, x, read):
        states = ops.linear_recurrence(gate.sigmoid(), x, 1)
        return (states * read).sum(-1), LAST_STATES[name](states)

    with checked_accesses():
        run = check(fn, rand(2, 19, 3, 5), rand(2, 19, 3, 5), rand(5), runs="summed_walk", slack=4)
    assert "column_walk" not in run.templates


NEAR_MISSES = {
    "the last state but one is read": lambda h, w: ((h * w).sum(2), h[-2].sin()),
    "the last lane is read": lambda h, w: ((h * w).sum(2), h[:, -1].sin()),
    "the last state is of a product": lambda h, w: ((h * w).sum(2), (h * 2)[-1].sin()),
    "the last state shows its neighbours": lambda h, w: (
        (h * w).sum(2),
        h[-1].as_strided((4,), (1,), 0).sin(),
    ),
    "the states are returned": lambda h, w: ((h * w).sum(2), h),
    "the steps are summed": lambda h, w: (h * w).sum(0),
    "the states are read in two layouts": lambda h, w: (h * h.mT).sum(2),
    "the states are repeated": lambda h, w: (h[..., None] * w[0]).sum(2),
    "the states are shifted": lambda h, w: (h[1:] * w[1:]).sum(2),
    "the product is by a matrix": lambda h, w: h @ w,
    "two axes are summed": lambda h, w: (h * w).sum((1, 2)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    def fn(x, weight):
        return NEAR_MISSES[name](x.cumsum(0), weight)

    check(fn, rand(19, 4, 4), rand(19, 4, 4), runs="column_walk", slack=4)
