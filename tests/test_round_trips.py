"""The gradient of a scan whose states are summed: backward recomputes them, and stores none."""

import functools
import itertools
import math

import pytest
import torch
from support.bounds import checked_accesses
from support.harness import FORCE, assert_matches, check, compare, plugged, rand
from test_summed_scans import SCANS, layer, selective
from torch.utils.checkpoint import checkpoint

from inductor_addplug import ops

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def check_gradients(fn, *args, slack=8, **keywords):
    run = check(fn, *args, runs="round_trip", grad=True, slack=slack, **keywords)
    assert "summed_walk" in run.templates and not {"column_walk", "row_walk"} & {*run.templates}
    return run


@pytest.mark.parametrize("name, states", [("recurrence", 5), slow("function", 16), ("cumsum", 8)])
def test_a_selective_scan_trains_in_two_launches(name, states):
    with checked_accesses():
        check_gradients(selective(SCANS[name]), *layer(width=19, states=states))


@pytest.mark.slow
def test_half_precision_accumulates_in_float32():
    check_gradients(selective(SCANS["recurrence"]), *layer(dtype=torch.bfloat16), slack=4)


@pytest.mark.slow
def test_one_graph_serves_every_size():
    fn, args = selective(SCANS["recurrence"]), layer(states=4)
    for tensor in (*args[:2], *args[3:]):
        torch._dynamo.maybe_mark_dynamic(tensor, (0, 1))
    compiled = plugged(fn)
    compare(compiled, fn, layer(batch=4, steps=9, states=4), grad=True, slack=8)
    assert "round_trip" in compare(compiled, fn, args, grad=True, slack=8).templates
    for batch, steps in (3, 2), (2, 32):
        assert not compare(compiled, fn, layer(batch, steps, states=4), grad=True, slack=8).code


@pytest.mark.slow
def test_packed_sequences_with_an_initial_and_a_last_state():
    def fn(x, step, rate, write, read, initial, starts):
        gate, x = (step.abs()[..., None] * -rate.abs()).exp(), x[..., None] * write[:, :, None]
        states = ops.linear_recurrence(gate, x, 1, initial=initial, starts=starts)
        return (states * read[:, :, None]).sum(-1), states[:, -1].exp()

    check_gradients(fn, *layer(states=4), rand(2, 3, 4), rand(2, 21, 1, 1, dtype=torch.bool))


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)])
def test_time_before_the_states_and_a_product_with_vectors(dtype):
    """This is how Hugging Face spells it."""

    def fn(x, step, rate, write, read):
        x, step = x.mT[..., None], step.mT[..., None].abs()
        pair = (step * -rate[:, None].abs()).exp(), step * write[:, None] * x
        states = ops.scan(pair, 2, lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]))[1]
        return states.transpose(1, 2) @ read.unsqueeze(-1)

    options = FORCE | {"shape_padding": False}
    run = check_gradients(fn, *layer(steps=11, states=4, dtype=dtype), options=options)
    assert "bmm(" not in run.code


@pytest.mark.slow
def test_operands_may_span_any_axes():
    """Their gradients are sums along every combination of the steps, the lanes and the slots."""

    def fn(read, *factors):
        return (math.prod(factors).cumsum(1) * read).sum(-1)

    *shapes, _ = itertools.product([2], (1, 9), (1, 17), (1, 3))
    with checked_accesses():
        check_gradients(fn, rand(2, 9, 1, 3), *(rand(*shape) for shape in shapes))


def test_an_input_that_eager_does_not_save_may_change_before_backward():
    def gradients(fn, args):
        x, shift, rate, read = (arg.clone().requires_grad_() for arg in args)
        result = fn(x, shift, rate, read)
        with torch.no_grad():
            x.zero_(), shift.zero_(), rate.zero_()
        return torch.autograd.grad(result.sum(), (x, shift, rate, read))

    def fn(x, shift, rate, read):
        return (ops.linear_recurrence(rate.sigmoid(), x + shift, 0) * read).sum(-1)

    args = rand(9, 3, 1), rand(9, 1, 4), rand(3, 4), rand(9, 1, 4)
    exact = gradients(fn, [arg.double() for arg in args])
    for got, want in zip(gradients(plugged(fn), args), exact, strict=True):
        assert_matches(got, want, slack=8)


@pytest.mark.slow
def test_layers_keep_their_own_scans_also_under_checkpointing():
    layer_of = selective(SCANS["cumsum"])

    def fn(x, *rest):
        return layer_of(checkpoint(layer_of, x, *rest, use_reentrant=False).tanh(), *rest)

    assert check_gradients(fn, *layer(steps=9, states=4)).templates.count("round_trip") == 2


NEAR_MISSES = {
    "backward reads the last state": lambda x, w, big: (
        ((states := (x * w).cumsum(0)) * w).sum(2),
        states[-1].sin(),
    ),
    "an input is as large as the states": lambda x, w, big: ((x * w + big).cumsum(0) * w).sum(2),
    "the gradient is a scan of the states": lambda x, w, big: ((x * w).logcumsumexp(0) * w).sum(2),
    "the scan runs from the far end": lambda x, w, big: (
        ops.linear_recurrence(w.sigmoid(), x * w, 0, reverse=True) * w
    ).sum(2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    args = rand(9, 3, 1), rand(9, 1, 4), rand(9, 3, 4)
    run = check(NEAR_MISSES[name], *args, runs="column_walk", grad=True, slack=8)
    assert "round_trip" not in run.templates
