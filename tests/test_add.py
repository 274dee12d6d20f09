import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, DTYPES, check, compare, compilations, picks, plugged, rand


def add(a, b):
    return a + b


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    check(add, rand(2500, dtype=dtype), rand(2500, dtype=dtype), runs="flat_tiles")


@pytest.mark.parametrize("size", [1, 2, 511, 512, 513, 1024])
def test_sizes_round_a_tile_edge(size):
    check(add, rand(size), rand(size), runs="flat_tiles")


LAYOUTS = {
    "scalar_a_row": (lambda: (rand(37, 45), rand(37, 1)), "flat_tiles"),
    "row_first": (lambda: (rand(37, 1), rand(37, 45)), "flat_tiles"),
    "long_odd_rows": (lambda: (rand(3, 8201), rand(3, 1)), "flat_tiles"),
    "bias": (lambda: (rand(37, 45), rand(45)), "flat_tiles"),
    "channel_bias": (lambda: (rand(2, 5, 7, 3), rand(5, 1, 1)), "flat_tiles"),
    "outer_sum": (lambda: (rand(9, 1, 7), rand(1, 11, 1)), "flat_tiles"),
    "zero_dim": (lambda: (rand(45), rand()), "flat_tiles"),
    "transposed": (lambda: (rand(70, 45), rand(45, 70).t()), "row_tiles"),
    "channels_last": (
        lambda: (rand(2, 9, 5, 7), rand(2, 5, 7, 9).permute(0, 3, 1, 2)),
        "row_tiles",
    ),
    "sliced": (lambda: (rand(9, 90)[:, 1:78], rand(9, 83)[:, 3:80]), "flat_tiles"),
    "sliced_in_vectors": (lambda: (rand(9, 96)[:, 8:88], rand(9, 1)), "row_tiles"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dynamic):
    make, template = LAYOUTS[layout]
    run = check(add, *make(), runs=template, dynamic=dynamic)
    assert len(run.kernels) == 1


def test_a_short_block_is_never_repeated_in_memory():
    run = check(lambda x, block: x + block.repeat(1, 6), rand(9, 48), rand(9, 8), runs="flat_tiles")
    assert len(run.kernels) == 1


def test_promotion_alpha_and_scalars():
    def fn(x, n, flag):
        return torch.add(x, n, alpha=0.25), torch.add(n, 5, alpha=3), flag + n, x + 1.5

    check(
        fn,
        rand(67, dtype=torch.float16),
        picks(40, 67),
        rand(67, dtype=torch.bool),
        runs="flat_tiles",
    )


def test_neighbours_come_along():
    def fn(table, ids, bias):
        return F.gelu(F.pad(table[ids] + bias, (1, 2), value=3.0)).t().contiguous()

    run = compare(plugged(fn), fn, (rand(20, 70), picks(20, 33) - 5, rand(70)))
    assert len(run.templates) == len(run.kernels) == 1


def test_a_concatenation_comes_along():
    check(
        lambda a, b: torch.cat([a + 1, b + 2], 1) + 3, rand(6, 10), rand(6, 11), runs="flat_tiles"
    )


def test_other_pointwise_operators_work_in_a_frame():
    def fn(x, edges):
        mantissa, exponent = torch.frexp(x)
        big = torch.arange(x.shape[0], device=x.device) * 2**30
        return mantissa + 1, exponent + torch.bucketize(x, edges) + big

    check(fn, rand(700), rand(9).sort().values, runs="flat_tiles")


def test_dropout_keeps_stocks_random_stream():
    def fn(x):
        return F.dropout(x + 1, 0.5)

    x, results = rand(900), []
    for options in ({"addplug.force": True}, {"addplug.disable": "add"}):
        torch.manual_seed(3)
        results.append(plugged(fn, options=options)(x))
    assert torch.equal(*results)
    assert 300 < results[0].count_nonzero() < 600


def test_in_place_on_a_view_touches_nothing_else():
    check(lambda x, y: x.add_(y), rand(9, 90)[:, 3:79], rand(9, 1), runs="row_tiles")


def test_a_reused_buffer_is_updated_once():
    check(
        lambda x, w, r: (x @ w).relu() + r, rand(40, 8), rand(8, 30), rand(40, 1), runs="flat_tiles"
    )


def test_dynamic_widths_need_at_most_one_more_compilation():
    compiled, before = plugged(add, dynamic=True), compilations()
    for rows, width in [(5, 32), (9, 64), (7, 33), (11, 47), (3, 128)]:
        compare(compiled, add, (rand(rows, width), rand(rows, 1)))
    assert compilations() - before <= 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, g, step: torch.add(w, g, alpha=step) + step,
        lambda w, g, step: torch.add(w, step, alpha=3) + g,
        lambda w, g, step: w.sub_(g, alpha=step) + step,
    ],
)
def test_a_changing_python_float_never_goes_stale(fn):
    compiled = plugged(fn)
    for step in (0.5, -0.125, 3.0, 1.0, 0.0, 0.5):
        compare(compiled, fn, (rand(45), rand(45), step))


def test_a_cpu_scalar_tensor():
    check(add, rand(45), torch.tensor(2.5), runs="flat_tiles")


@pytest.mark.parametrize(
    ("fn", "shape", "options"),
    [
        (lambda a, b: (a + b).sum(1), (9, 300), {"addplug.force": True}),
        (lambda a, b: a * b, (9, 300), {"addplug.force": True}),
        (add, (0, 5), {"addplug.force": True}),
        (add, (9, 300), {}),
    ],
    ids=["reduction", "no_add", "empty", "small"],
)
def test_what_stays_with_stock(fn, shape, options):
    check(fn, rand(*shape), rand(*shape), runs=None, options=options)


def test_complex_operands_are_left_unchanged():
    z = torch.randn(29, dtype=torch.complex64, device=DEVICE)
    before = z.clone()
    torch.testing.assert_close(plugged(add)(z, z), 2 * before)
    assert torch.equal(z, before)
