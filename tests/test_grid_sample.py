"""The backward of `grid_sample`, spelt as a scatter."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.bounds import checked_accesses
from support.harness import (
    FORCE,
    assert_matches,
    check,
    compare,
    compilations,
    generated_code,
    pinned,
    plugged,
    rand,
    with_card,
)

from inductor_addplug import report

aten = torch.ops.aten
slow = pytest.mark.slow

MODES, PADDINGS = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
IN_ATEN = "= torch.ops.aten.grid_sampler_2d_backward.default("
TEMPLATES = {"atomic_rows", "sorted_segments"}


def backward(mode="bilinear", padding="zeros", aligns=False):
    """The operator alone, since stock's forward takes longer to compile than it."""

    def fn(grad, image, grid):
        op = aten.grid_sampler_2d_backward if image.ndim == 4 else aten.grid_sampler_3d_backward
        how = MODES.index(mode), PADDINGS.index(padding), aligns
        return op(grad, image, grid, *how, [True, True])

    return fn


def operands(sizes=(4, 5), points=(3, 6), batches=2, channels=3, dtype=torch.float64):
    """Many points lie outside the image, some by several reflections."""
    grid = 2 * rand(batches, *points, len(sizes), dtype=dtype)
    return *(rand(batches, channels, *shape, dtype=dtype) for shape in (points, sizes)), grid


@slow
@pytest.mark.parametrize(
    ("mode", "padding", "aligns"),
    [(*pair, n % 2 == 1) for n, pair in enumerate(itertools.product(MODES, PADDINGS))],
)
def test_each_way_of_sampling(mode, padding, aligns):
    grad, image, grid = operands(sizes=(5, 1) if aligns else (4, 8))
    # These lie exactly on pixels, between two, and on the edges and their reflections.
    grid[0, 0] = grid.new_tensor([[-1, 1], [0, 0], [0.125, 0.25], [3, -3], [0.875, -0.75], [5, 2]])
    with checked_accesses():
        check(backward(mode, padding, aligns), grad, image, grid, runs="atomic_rows")


@slow
@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("nearest", "zeros")])
def test_volumes(mode, padding):
    check(backward(mode, padding), *operands((3, 4, 5), (2, 1, 3)), runs="atomic_rows")


def test_a_step_repeats_its_bits_where_eager_refuses():
    def fn(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    _, image, grid = operands(dtype=torch.float32)
    compiled = plugged(fn, options={})
    torch.use_deterministic_algorithms(True)
    run = compare(compiled, fn, (image, grid), grad=True)
    assert run.templates and not {"atomic_rows"} & set(run.templates)
    assert IN_ATEN not in run.code


@slow
def test_one_graph_serves_other_sizes():
    fn = backward("bilinear", "zeros")
    compiled, before = plugged(fn, dynamic=True, options=pinned("Segments")), compilations()
    for sizes in [((4, 5), (6, 7), 9, 3), ((9, 2), (3, 2), 2, 5)]:
        run = compare(compiled, fn, operands(*sizes))
        assert "sorted_segments" in run.templates or not run.code
    assert compilations() == before + 1


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once_at_any_size(dtype):
    grad, image, grid = operands((2, 2), (20, 20), batches=1, dtype=dtype)
    args = grad.abs(), image, grid / 4
    with generated_code() as modules:
        got = plugged(backward(), options={})(*args)
    assert any(template in modules[0] for template in TEMPLATES)
    for one, exact in zip(got, backward()(*(arg.double() for arg in args)), strict=True):
        assert one.dtype == dtype
        assert_matches(one, exact)


@slow
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_point_that_is_not_a_number_has_no_taps(padding):
    """That is ATen's rule on CUDA. On the CPU it has others, and can crash."""
    grad, image, grid = operands()
    wild, harmless = grid.clone(), grad.clone()
    wild[:, 0, 0, 0], wild[:, 0, 1, 1], harmless[:, :, 0, :2] = math.nan, math.nan, 0
    if padding == "zeros":
        wild[:, 1, :3, 0] = wild.new_tensor([math.inf, -1e30, 2])
        grad[:, :, 1, :3], harmless[:, :, 1, :3] = math.nan, 0
    fn = backward(padding=padding)
    with checked_accesses(), report.collecting() as found:
        got = plugged(fn)(grad, image, wild)
    assert TEMPLATES & {site.template for site in found.sites}
    for one, exact in zip(got, fn(harmless, image, grid), strict=True):
        assert_matches(one, exact)


@slow
def test_cudnns_form():
    def fn(grad, image, grid):
        return aten.cudnn_grid_sampler_backward(image, grid, grad)

    with torch.library._scoped_library("aten", "IMPL") as library:
        plain = backward(aligns=True)
        library.impl("cudnn_grid_sampler_backward", lambda x, at, g: plain(g, x, at), "CPU")
        check(fn, *operands(), runs="atomic_rows")


@slow
def test_rows_are_copied_only_if_their_channels_lie_apart():
    def fn(grad, image, grid):
        return backward()(grad, image, grid)[0]

    grad, image, grid = operands()
    apart = check(fn, grad, image, grid, runs="atomic_rows")
    last = grad.contiguous(memory_format=torch.channels_last)
    side_by_side = check(fn, last, image, grid, runs="atomic_rows")
    assert "(36, 3)" in apart.code and "(36, 3)" not in side_by_side.code


@slow
def test_the_grids_gradient_alone_needs_no_scatter():
    def fn(grad, image, grid):
        return aten.grid_sampler_2d_backward(grad, image, grid, 0, 0, False, [False, True])[1]

    run = compare(plugged(fn), fn, operands())
    assert run.kernels and not TEMPLATES & set(run.templates) and IN_ATEN not in run.code


@slow
def test_only_dense_grids_of_wide_rows_are_taken_for_speed():
    for points, channels, is_taken in [((8, 6), 16, True), ((8, 6), 8, False), ((4, 5), 16, False)]:
        torch.compiler.reset()
        with with_card(sampled_elements=0):
            args = operands(points=points, batches=1, channels=channels)
            run = compare(plugged(backward(), options={}), backward(), args)
        assert (IN_ATEN not in run.code) == is_taken


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "ATen's one kernel"),
        ({**FORCE, "addplug.disable": "scatter"}, "disabled"),
        ({**FORCE, "addplug.target": "ascend-a2"}, "torch_npu"),
    ],
)
def test_what_is_left_to_aten_has_a_reason(options, reason):
    with report.collecting() as found:
        run = compare(plugged(backward(), options=options), backward(), operands())
    (site,) = found.sites
    assert reason in site.reason and not run.kernels
