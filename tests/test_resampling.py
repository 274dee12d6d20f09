"""The backward of `interpolate` and of adaptive average pooling, as gathers."""

import itertools
import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.bounds import checked_accesses
from support.harness import (
    FORCE,
    assert_matches,
    compare,
    compilations,
    decisions,
    plugged,
    rand,
    with_card,
)
from torch.utils.checkpoint import checkpoint

from inductor_addplug.scatter.hidden.resampling import gathered

slow = pytest.mark.slow

MODES = {"nearest": "nearest", "nearest-exact": "nearest-exact", "linear": "bilinear"}
MODES |= {"cubic": "bicubic", "area": "area"}


def gathers(fn, *args, compiled=None, options=FORCE, slack=1):
    """Whether the backward is ours. Its results are checked either way."""
    with decisions() as found, checked_accesses():
        run = compare(compiled or plugged(fn, options=options), fn, args, grad=True, slack=slack)
    is_ours = any("each pixel gathers" in site.reason for site in found.sites)
    assert not (is_ours and re.search(r"tl\.atomic|= torch\.ops\.[\w.]+backward[\w.]+\(", run.code))
    return is_ours


@pytest.mark.parametrize(
    ("mode", "aligns"), [*itertools.product(MODES, [False]), ("linear", True), ("cubic", True)]
)
def test_the_windows_hold_every_tap(mode, aligns):
    """This runs the spelling in eager, which is quick enough for many sizes."""
    sized = [(size, {"size": (to, 2)}) for size in (1, 2, 5, 12) for to in (1, 3, 5, 36, 50)]
    scaled = [(7, {"scale_factor": (factor, 1)}) for factor in (0.3, 0.5, 1.7, 2, 3, 4.5)]
    for size, how in [*sized, *(scaled if mode != "area" else ())]:
        # On a GPU, eager's backward of `nearest-exact` breaks ties otherwise than its forward.
        x = torch.randn(1, 1, size, 2).requires_grad_()
        result = F.interpolate(x, mode=MODES[mode], align_corners=aligns or None, **how)
        grad = torch.randn(result.shape)
        got = gathered(grad, x.shape[2:], mode, how.get("scale_factor", (0, 0)), aligns)
        assert_matches(got, torch.autograd.grad(result, x, grad)[0], slack=4)


def test_an_upsampled_loss_takes_no_scatter():
    def fn(x):
        return F.interpolate(x, scale_factor=2, mode="linear").mul_(2).log_softmax(1)

    with with_card(resampled_elements=2 * 3 * 8):
        assert gathers(fn, rand(2, 3, 4), options={})


@slow
@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((2, 3, 5), {"size": 64, "mode": "linear", "align_corners": True}),
        ((1, 2, 5, 4), {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
        ((1, 2, 2, 3, 4), {"size": (5, 3, 2), "mode": "nearest-exact"}),
        ((1, 2, 5, 3), {"size": (3, 7), "mode": "area"}),
        ((1, 2, 5, 3, 4), {"size": (3, 2, 4), "mode": "area"}),
    ],
)
def test_each_mode(shape, how):
    assert gathers(partial(F.interpolate, **how), rand(*shape), slack=2)


@slow
def test_pooling_keeps_the_layout_and_rounds_once():
    x = rand(2, 4, 3, 5, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    assert gathers(lambda x: F.adaptive_avg_pool2d(x, (20, 3)).flatten(), x, options={})


@slow
def test_one_graph_serves_other_ratios():
    def fn(x, like):
        return F.interpolate(x, like.shape, mode="linear") + like

    compiled, before = plugged(fn, dynamic=True), compilations()
    assert gathers(fn, rand(2, 3, 5), rand(11), compiled=compiled, slack=4)
    for size, to in [(9, 4), (4, 90)]:
        compare(compiled, fn, (rand(2, 3, size), rand(to)), grad=True, slack=4)
    assert compilations() == before + 1


@slow
def test_a_dynamic_size_that_is_scaled_by_a_float():
    fn = partial(F.interpolate, scale_factor=2.5)
    compiled = plugged(lambda x: fn(x) + 1, dynamic=True)
    assert gathers(lambda x: fn(x) + 1, rand(2, 3, 5), compiled=compiled)
    compare(compiled, lambda x: fn(x) + 1, [rand(2, 3, 8)], grad=True)


@slow
def test_a_nan_reaches_only_the_pixels_that_were_read():
    fn = partial(F.interpolate, scale_factor=2, mode="linear")
    x, grad = rand(1, 1, 8).requires_grad_(), rand(1, 1, 16)
    grad[..., 6] = math.nan
    with decisions() as found:
        (got,) = torch.autograd.grad(plugged(fn)(x), x, grad)
    assert "interpolate_backward" in {site.op for site in found.sites}
    assert_matches(got, torch.autograd.grad(fn(x), x, grad)[0])


@slow
def test_a_checkpoint_in_deterministic_mode(deterministic):
    def fn(x):
        return checkpoint(lambda x: F.interpolate(x, scale_factor=2).sin(), x, use_reentrant=False)

    assert gathers(fn, rand(1, 2, 3, 3), options={})


@slow
@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (partial(F.interpolate, scale_factor=2), {}),
        (partial(F.interpolate, size=3, mode="bilinear", antialias=True), FORCE),
        (partial(F.interpolate, scale_factor=2), {**FORCE, "addplug.disable": "scatter"}),
        (lambda x: torch.vmap(partial(F.interpolate, scale_factor=2))(x[None]), FORCE),
    ],
)
def test_near_misses_keep_stocks_gradient(fn, options):
    assert not gathers(fn, rand(1, 2, 4, 5), options=options)
