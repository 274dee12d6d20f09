import pytest
import torch
import torch.nn.functional as F
from support.bounds import checked_accesses
from support.harness import DEVICE, DTYPES, check, compare, compilations, picks, plugged, rand

# A shape and an axis for each template.
SHAPES = {
    "column_walk": ((2, 300, 24), 1),
    "lookback of columns": ((4200, 3), 0),
    "row_walk": ((3, 2100), 1),
    "lookback": ((2, 33_001), 1),
}
every_template = pytest.mark.parametrize(
    ("template", "shape", "dim"),
    [(name.split()[0], *form) for name, form in SHAPES.items()],
    ids=SHAPES,
)


def associative_scan(combine, xs, dim):
    """Torch's own wrapper refuses CPU tensors before 2.14."""
    moved = [x.movedim(dim, 0) for x in xs]
    results = torch.ops.higher_order.associative_scan(combine, moved, ())
    return [result.movedim(0, dim).contiguous() for result in results]


def compose(early_gate, early_sum, gate, drive):
    return [early_gate * gate, early_sum * gate + drive]


@every_template
@pytest.mark.parametrize("dynamic", [False, True])
def test_neighbours_fuse_forward_and_backward(template, shape, dim, dynamic):
    run = check(
        lambda x: (x * 2).cumsum(dim).sin(),
        rand(*shape).double(),
        runs=template,
        grad=True,
        dynamic=dynamic,
        slack=1000,
    )
    # Where lanes are few, a launch before the scan zeroes the tiles' status.
    assert len(run.kernels) == (4 if shape[dim] > 4000 else 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "template"), [(0, "column_walk"), (1, "row_walk")])
def test_every_dtype(dim, template, dtype):
    def fn(x):
        return x.cumsum(dim), *x.cummin(dim), x.cummax(dim).values

    check(fn, rand(70, 40, dtype=dtype), runs=template)


def test_dtype_argument():
    def fn(x, n):
        return x.cumsum(0, dtype=torch.float64), n.cumsum(0, dtype=torch.int8), n.cumprod(0)

    check(fn, rand(70, 5), picks(100, 70, 5, dtype=torch.int32), runs="column_walk")


def test_the_cumsum_of_a_constant_keeps_its_dtype():
    def fn(x):
        return torch.ones(x.shape, dtype=torch.bool, device=x.device).cumsum(
            -1, dtype=torch.float16
        ), x * 2

    check(fn, rand(3, 21), runs="row_walk")
    check(fn, rand(3, 21), runs=None, options={})


@every_template
def test_large_integers_are_exact(template, shape, dim):
    check(lambda n: n.cumsum(dim) + 1, rand(*shape, dtype=torch.int64), runs=template)


@every_template
def test_half_precision_is_carried_in_float32(template, shape, dim):
    terms = torch.rand(shape, device=DEVICE).bfloat16()
    check(
        lambda s, p: (s.cumsum(dim), p.cumprod(dim)),
        terms,
        1 + rand(*shape).bfloat16() / 256,
        runs=template,
    )


@every_template
def test_nan_and_infinity_spread_only_forward(template, shape, dim):
    x = rand(*shape)
    x.view(-1)[[x.numel() // 3, x.numel() - 7]] = torch.tensor(
        [torch.inf, torch.nan], device=DEVICE
    )
    check(lambda x: x.cumsum(dim), x, runs=template)


@every_template
def test_extremes_break_ties_and_carry_nan_as_in_eager(template, shape, dim):
    x = picks(4, *shape).float()
    x.select(dim, 0).fill_(-torch.inf)
    x.view(-1)[[x.numel() // 3, x.numel() // 3 + 72]] = torch.nan
    run = check(lambda x: [t * 2 for t in x.cummax(dim)], x, runs=template)
    assert template in run.kernels[-1]


def test_the_last_maximum_receives_the_gradient():
    check(lambda x: tuple(x.cummax(1)), picks(4, 5, 280).float(), runs="row_walk", grad=True)


@every_template
def test_logcumsumexp_with_masked_runs(template, shape, dim):
    x = rand(*shape) * 30
    x.narrow(dim, 0, 70).fill_(-torch.inf)
    x.narrow(dim, 150, 9).fill_(-torch.inf)
    check(lambda x: x.logcumsumexp(dim), x, runs=template)


def test_logcumsumexp_gradient():
    check(
        lambda x: x.logcumsumexp(0), rand(40, 6).double(), runs="column_walk", grad=True, slack=100
    )


def test_cumprod_gradient_is_one_scan_and_exact_at_zeros():
    x = 1 + rand(4, 8300).double() / 200
    x[1, 17] = x[2, 0] = x[2, 900] = x[3, -1] = 0
    run = check(lambda x: x.cumprod(1), x, runs="row_walk", grad=True, slack=100)
    assert len(run.templates) == 2
    assert len(run.kernels) <= 3


@every_template
@pytest.mark.parametrize("reverse", [False, True])
def test_a_custom_combine_keeps_its_operand_order(template, shape, dim, reverse):
    def fn(gate, drive):
        xs = [x.flip(dim) if reverse else x for x in (gate, drive)]
        result = associative_scan(compose, xs, dim)[1]
        return result.flip(dim) if reverse else result

    run = check(fn, torch.rand(shape, device=DEVICE), rand(*shape), runs=template)
    assert template in run.kernels[-1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_combine_over_mixed_dtypes(dynamic):
    def count_above(total, count, value, one):
        return [total + value, count + one]

    def fn(x, n):
        return associative_scan(count_above, [x, n], 0)

    check(
        fn, rand(70, 6), picks(2**24, 70, 6, dtype=torch.int32), runs="column_walk", dynamic=dynamic
    )


@pytest.mark.parametrize("length", [2, 7, 8, 9, 255, 256, 257, 4097])
@pytest.mark.parametrize(("dim", "template"), [(0, "column_walk"), (1, "row_walk")])
def test_lengths_round_a_tile_edge_in_both_directions(dim, template, length):
    x = rand(length, 5) if dim == 0 else rand(5, length)
    template = "lookback" if dim == 0 and length > 4000 else template
    check(lambda x: (x.cumsum(dim), x.flip(dim).cumsum(dim).flip(dim)), x, runs=template)


def test_a_split_scan_over_several_windows():
    check(lambda n: n.cumsum(0), picks(100, 128 * 4096 + 5000), runs="lookback")


STRIDED = {
    "transposed_input": (lambda: rand(50, 40).t(), 0),
    "transposed_last_axis": (lambda: rand(50, 40).t(), 1),
    "sliced": (lambda: rand(9, 50, 12)[::2, 3:, 1:8], 1),
    "expanded": (lambda: rand(6, 40, 1).expand(6, 40, 9), 1),
    "five_axes": (lambda: rand(2, 3, 17, 4, 5).permute(3, 0, 2, 4, 1), -3),
}


@pytest.mark.parametrize("form", STRIDED)
def test_strides_need_no_copy(form):
    make, dim = STRIDED[form]
    run = compare(plugged(lambda x: x.cumsum(dim)), lambda x: x.cumsum(dim), (make(),))
    assert len(run.templates) == len(run.kernels) == 1


EXCLUSIVE = {
    "cat_before": lambda x: torch.cat([torch.ones_like(x[:, :1]), x], 1).cumprod(1)[:, :-1] * x,
    "pad_before": lambda x: F.pad(x[:, :-1], (1, 0)).cumsum(1) * x,
    "cat_after": lambda x: torch.cat([x.new_zeros(5, 1), x.cumsum(1)[:, :-1]], 1) * x,
    "pad_after": lambda x: F.pad(x.cumsum(1), (1, 0))[:, :-1] * x,
    "offsets": lambda x: F.pad((x > 1).cumsum(1), (1, 0)),
}


@pytest.mark.parametrize("form", EXCLUSIVE)
def test_a_shift_is_absorbed(form):
    run = check(EXCLUSIVE[form], 1 + rand(5, 70) / 9, runs="row_walk")
    assert len(run.kernels) == 1


def test_a_pad_that_is_no_identity_stays_outside():
    check(lambda x: F.pad(x.cumsum(1), (1, 0), value=2.0), rand(5, 70), runs="row_walk")


def test_independent_scans_share_a_launch():
    def fn(x, n):
        first = x.cumsum(0).relu()
        return first, (n * 2).cumsum(0, dtype=torch.int32), first.cummax(0).values

    run = check(fn, rand(70, 6), picks(9, 70, 6), runs="column_walk")
    assert len(run.kernels) == 2


def test_a_scan_beside_a_reduction_stays_in_stocks_one_kernel():
    run = check(
        lambda x: (x / x.sum(1, True)).cumsum(1), rand(300, 260).abs(), runs=None, options={}
    )
    assert len(run.kernels) == 1


def test_dynamic_sizes_share_a_compilation():
    def fn(x):
        return x.cumsum(0)

    compiled, before = plugged(fn, dynamic=True), compilations()
    for shape in [(70, 9), (2, 3), (700, 41)]:
        compare(compiled, fn, (rand(*shape),))
    assert compilations() - before == 1


def test_a_length_that_depends_on_data():
    def fn(x, keep):
        return x[keep.nonzero()[:, 0]].cumsum(0)

    compiled = plugged(fn)
    runs = [
        compare(compiled, fn, (rand(90, 4), torch.arange(90, device=DEVICE) < n))
        for n in (50, 0, 1)
    ]
    assert runs[0].templates == ["column_walk"]


def test_a_sum_of_a_scan_of_at_most_one_step_reads_nothing_if_there_is_none():
    nothing = torch.zeros(1, dtype=torch.bool, device=DEVICE)
    with checked_accesses():
        check(lambda x, keep: x[keep].cumsum(0).sum(0), rand(1, 40), nothing, runs="column_walk")


def test_nothing_to_combine():
    def fn(x):
        return x.cumsum(0), x.cumprod(-1), *x.cummax(0), x.new_full((), 2.5).cumsum(-1)

    check(fn, rand(), runs=None)
    check(fn, rand(1, 1), runs=None)
    check(lambda x: (x.cumsum(1), x.cumprod(1)), rand(4, 0, 3), runs=None, grad=True)


@every_template
def test_deterministic_bits_repeat(deterministic, template, shape, dim):
    def fn(x):
        return x.cumsum(dim)

    x = rand(*shape)
    first = check(fn, x, runs=template).outputs[0]
    assert all(torch.equal(plugged(fn)(x), first) for _ in range(3))
