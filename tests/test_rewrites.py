"""A rewrite keeps all that can be observed, and leaves alone what it cannot keep."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    DEVICE,
    FORCE,
    Run,
    assert_matches,
    check,
    compare,
    compilations,
    decisions,
    generated_code,
    picks,
    plugged,
    rand,
    with_card,
)
from support.pass_checks import checked_passes

import inductor_addplug
from inductor_addplug import ops


@pytest.fixture(autouse=True)
def every_pass_is_checked():
    with checked_passes():
        yield


def windows(x):
    sums = x.cumsum(1)[:, :-1]
    return sums.as_strided((4, 6, 3), (sums.stride(0), 1, 1)) * 2


def past_the_cut(x):
    return x.cumsum(0)[:-1].as_strided(x.shape, x.stride()) * 2


def windows_of_a_reverse_scan(x):
    sums = ops.scan(x, 1, reverse=True)[:, 1:]
    return sums.as_strided((4, 2), (sums.stride(0), 3), 1) * 2


@pytest.mark.parametrize("fn", [windows, past_the_cut, windows_of_a_reverse_scan])
def test_as_strided_sees_eagers_memory(fn):
    run = compare(plugged(fn), fn, [rand(4, 9)])
    assert len(run.templates) == 1


def test_as_strided_of_a_scan_that_stock_runs():
    check(windows, rand(4, 9, dtype=torch.bfloat16), runs=None, options={})


def test_a_saved_view_of_a_truncated_scan_has_the_strides_of_each_size():
    def fn(x, weight):
        return x.detach().cumsum(1)[:, :-1].transpose(1, 2) @ weight

    compiled = plugged(fn, dynamic=True)
    runs = [
        compare(compiled, fn, (rand(n, t, 4), rand(n, t - 1, 3)), grad=True, slack=10)
        for n, t in ((2, 9), (6, 13))
    ]
    assert "column_walk" in runs[0].templates


@pytest.mark.parametrize("in_index", [False, True])
def test_a_derived_size_of_one_broadcasts(in_index):
    def fn(table, index, rows):
        if in_index:
            return table.index_put((index, index[::8] % 4), rows[0, 0], True)
        return table.index_put((index,), rows[::8], True)

    check(fn, rand(9, 4), picks(9, 3), rand(6, 4), runs="atomic_rows", dynamic=True)


def test_complex_neighbours_keep_stocks_fallbacks():
    def fn(x, src, dst):
        z = torch.complex(x, x * 2)
        offsets = torch.cat([z.new_zeros(1), z.cumsum(0)])
        return torch.zeros_like(x).index_add(0, dst, z[src].abs()), offsets.real * 2

    check(fn, rand(20), picks(20, 90), picks(20, 90), runs="atomic_rows")


def test_a_site_that_inductor_is_told_to_leave_to_aten():
    options = FORCE | {"fallback_by_default": True}
    (site,) = inductor_addplug.explain(lambda x: x.cumsum(0), options=options)(rand(9, 8)).sites
    assert site.template is None and "ATen" in site.reason


def grouped_draws(x, index):
    return torch.multinomial(x.cumsum(2)[0], 2), torch.poisson(x).cumsum(2)


def draws_into_a_sort(x, index):
    first = torch.poisson((x > 0).cumsum(2).float().flatten()).view(x.shape)
    both = first + torch.poisson((x > 0).float().flatten()).view(x.shape).long().cumsum(2)
    return torch.zeros_like(both).index_add(0, index, both[index])


@pytest.mark.parametrize("fn", [grouped_draws, draws_into_a_sort])
def test_random_draws_keep_their_order(fn, deterministic):
    x, index, results = picks(4, 3, 63, 3).float() + 1, picks(3, 2), []
    torch.use_deterministic_algorithms(True, warn_only=True)  # Eager's cumsum would refuse.
    for run in (plugged(fn, options=FORCE | {"fallback_random": True}, dynamic=True), fn):
        torch.manual_seed(1)
        results.append(run(x, index))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_scans_that_would_be_refused_together_run_apart():
    def fn(x, y):
        narrow = x[:, ::2]
        return narrow.cumsum(0), narrow.sum(0), y.t().cumsum(0)

    with with_card(small_transposing_elements=0):
        run = check(fn, rand(200, 32), rand(16, 200), runs="column_walk", options={})
    assert len(run.templates) == 2


SCALED = {
    "numpy": lambda x, y, index, a: torch.add(x, x2=y, alpha=a),
    "all_named": lambda x, y, index, a: torch.sub(x2=y, alpha=a, x1=x),
    "rsub": lambda x, y, index, a: torch.rsub(x, y, alpha=a),
    "aten": lambda x, y, index, a: torch.ops.aten.add.Tensor(x, y, alpha=a),
    "unbound": lambda x, y, index, a: torch.Tensor.add_(x.clone(), y, alpha=a),
    "deprecated": lambda x, y, index, a: torch.add(x, a, y),
    "index_add": lambda x, y, index, a: x.index_add(0, source=y, index=index, alpha=a),
}


@pytest.mark.filterwarnings("ignore:This overload of add is deprecated")
@pytest.mark.parametrize("name", SCALED)
def test_a_changing_alpha_in_any_spelling(name):
    compiled, args = plugged(SCALED[name]), (rand(6), rand(6), picks(6, 6))
    for alpha in (0.5, 0.25, -3.0, 1.5):
        assert_matches(compiled(*args, alpha), SCALED[name](*args, alpha))


def test_a_function_may_detach_an_outside_tensor():
    def fn(x, cap):
        return ops.scan(x.detach(), 0, lambda a, b: a.maximum(b).minimum(cap.detach())) * x * cap

    check(fn, rand(30, 8), rand(8), runs="column_walk", grad=True)


def test_bools_stay_bools_under_a_changing_alpha():
    def fn(x, y, counts, alpha):
        return torch.add(x, y, alpha=alpha) + counts

    args = rand(40, dtype=torch.bool), rand(40, dtype=torch.bool), picks(9, 40)
    compiled = plugged(fn, dynamic=True)
    for alpha in (2, 3, 0, 256):
        assert_matches(compiled(*args, alpha), fn(*args, alpha))


def test_cumprod_by_numpys_names():
    check(lambda x: torch.cumprod(a=x, axis=1), rand(4, 6), runs="row_walk", grad=True)


@pytest.mark.parametrize(
    ("fn", "template"),
    [(lambda x: x.cumsum(1), "row_walk"), (lambda x: x + x[:, :1], "row_tiles")],
)
def test_bounds_on_a_size_are_kept_even_with_a_cached_graph(fn, template):
    for bounds in ({}, {"min": 2, "max": 100_000}):
        torch.compiler.reset()
        x = rand(4, 256)
        torch._dynamo.mark_dynamic(x, 1, **bounds)
        with generated_code() as modules:
            assert_matches(plugged(fn)(x), fn(x.double()))
        assert template in Run([], "".join(modules)).templates


def test_bounds_on_the_rows_of_a_repeatable_scatter(deterministic):
    table, index, rows = rand(50, 40), picks(50, 70), rand(70, 40)
    torch._dynamo.mark_dynamic(table, 0, min=2, max=100_000)
    got = plugged(torch.index_add)(table, 0, index, rows)
    assert_matches(got, table.double().index_add(0, index, rows.double()))


@pytest.mark.parametrize(
    "scatter",
    [
        lambda table, index, rows: table.index_add(1, index, rows[1:]),
        lambda table, index, rows: table.t().index_put((index,), rows[1:].t(), accumulate=True),
    ],
    ids=["index_add", "index_put"],
)
def test_a_check_of_shapes_keeps_the_bounds_and_still_holds_at_later_calls(scatter):
    def arguments(height, other_height):
        table, rows = rand(height, 9), rand(other_height, 30)
        for tensor in table, rows:
            torch._dynamo.mark_dynamic(tensor, 0, min=3, max=1000)
        return table, picks(9, 30), rows

    compiled = plugged(scatter)
    for height in 5, 8:
        args = arguments(height, height + 1)
        assert_matches(compiled(*args), scatter(*args))
    with pytest.raises(RuntimeError, match="source must match"):
        compiled(*arguments(8, 12))


def sum_of_rows(table, index, rows):
    return table.scatter_add(0, index[:, None].expand_as(rows), rows)


@pytest.mark.parametrize(("width", "columns"), [(6, 6), (4, 1)], ids=["whole", "narrower"])
def test_an_expanded_index_names_whole_rows_though_two_symbols_give_the_width(width, columns):
    table, index, rows = rand(5, 6), picks(5, 20), rand(20, width)
    for tensor in table, rows:
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    (site,) = inductor_addplug.explain(sum_of_rows, options=FORCE)(table, index, rows).sites
    assert site.template and site.sizes["columns"] == columns


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_index_that_gets_narrower_than_its_target_takes_one_more_graph(deterministic, grad):
    compiled, graphs = plugged(sum_of_rows), []
    for table_width, width in (6, 6), (9, 9), (12, 12), (12, 7), (13, 8):
        before, args = compilations(), (rand(5, table_width), picks(5, 20), rand(20, width))
        run = compare(compiled, sum_of_rows, args, grad=grad)
        assert "sorted_segments" in run.templates or compilations() == before
        graphs.append(compilations() - before)
    assert graphs == [1, 1, 0, 1, 0]


def test_a_marked_width_is_not_fixed_to_the_targets_even_by_a_cached_graph():
    for mark in torch._dynamo.maybe_mark_dynamic, torch._dynamo.mark_dynamic:
        torch.compiler.reset()
        table, index, rows = rand(5, 6), picks(5, 20), rand(20, 6)
        mark(rows, 1)
        got = plugged(sum_of_rows)(table, index, rows)
        assert_matches(got, sum_of_rows(table.double(), index, rows.double()))


def test_values_that_broadcast_in_part_of_the_bounds_are_left_to_aten(deterministic):
    def fn(table, index):
        return table.index_put((index,), table[::64], accumulate=True)

    table, index = rand(3, 31).t(), picks(31, 20)
    torch._dynamo.mark_dynamic(table, 0, min=2, max=1000)
    with decisions() as found:
        assert_matches(plugged(fn)(table, index), fn(table.double(), index))
    (site,) = found.sites
    assert site.template is None and "narrow the bounds" in site.reason


def test_a_scatter_whose_source_is_a_scan_that_is_rewritten():
    def fn(table, index, x):
        return table.index_add(0, index, torch.cat([x[:1] * 0, x.cumsum(0)])[:-1]).scatter_add(
            0, index[:, None].expand_as(x), torch.nn.functional.pad(x.cumsum(1), (1, 0))[:, :-1]
        )

    check(fn, rand(7, 6), picks(7, 20), rand(20, 6), runs="atomic_rows")


def test_an_updated_slice_keeps_its_strides_beside_a_scatter():
    def fn(x, index):
        last = x[:, -1]
        last[:, 1:] = last[:, :-1] * 2
        return last[:, 1:], x.index_add(1, index, x)

    check(fn, rand(6, 8, 9)[:4, :5, :7], picks(5, 5), runs="atomic_rows")


@pytest.mark.parametrize("options", [FORCE, {}], ids=["ours", "stocks"])
def test_the_first_gate_never_matters(options):
    gate, x = rand(3, 40).sigmoid(), rand(3, 40)
    want = ops.linear_recurrence(gate.double(), x.double(), 1)
    gate[:, 0] = torch.tensor([torch.nan, torch.inf, 2])
    assert_matches(plugged(ops.linear_recurrence, options=options)(gate, x, 1), want)


def test_a_changing_alpha_of_a_scatter_needs_only_its_own_family():
    def fn(x, index, alpha):
        return x.index_add(0, index, x, alpha=alpha)

    compiled, args = plugged(fn, options={"addplug.disable": "add"}), (rand(6), picks(6, 6))
    for alpha in (0.5, 0.25, -3.0):
        assert_matches(compiled(*args, alpha), fn(*args, alpha))


def test_index_put_is_not_served_the_cached_graph_of_index_add():
    def add(x, edges):
        rows, index = x[edges[0]], edges[1]
        return x.index_add(0, index, rows)

    def put(x, edges):
        rows, index = x[edges[0]], edges[1]
        return x.index_put((index,), rows, accumulate=True)

    x, edges = rand(4, 8), torch.tensor([[0, 1, 2], [0, 1, -1]], device=DEVICE)
    check(add, x, edges.abs(), runs="atomic_rows")
    check(put, x, edges, runs="atomic_rows")


@pytest.mark.parametrize(
    "options", [FORCE, FORCE | {"addplug.target": "ascend-a2"}], ids=["gpu", "npu"]
)
def test_a_function_closes_over_tensors_and_numbers(options):
    def fn(x, ceilings, modulus):
        capped = ops.scan(x, 1, lambda a, b: torch.minimum(a + b, ceilings[1].unsqueeze(-1)))
        return capped, ops.scan(x % modulus, 0, lambda a, b: (a + b) % modulus)

    compiled, x, ceilings = plugged(fn, options=options), picks(4, 6, 9), picks(9, 2, 6) + 4
    runs = [compare(compiled, fn, (x, ceilings, modulus)) for modulus in (7, 5, 3)]
    assert "addplug.target" in options or {"row_walk", "column_walk"} <= set(runs[1].templates)


@pytest.mark.parametrize(
    "options", [FORCE, FORCE | {"addplug.target": "ascend-a2"}], ids=["gpu", "npu"]
)
def test_a_state_of_zero_survives_gates_whose_product_overflows(options):
    gate, x = torch.full((300,), 1e10, device=DEVICE), torch.zeros(300, device=DEVICE)
    x[-1] = 3
    for fn in (ops.linear_recurrence, plugged(ops.linear_recurrence, options=options)):
        assert torch.equal(fn(gate, x, 0), x)


@pytest.mark.parametrize("alpha", [2, 0, -256, True])
def test_bools_stay_bools_under_a_fixed_alpha(alpha):
    def fn(x, y, index):
        added = x.add(y, alpha=alpha), x.add(True, alpha=alpha)
        return [one.cumsum(0) for one in (*added, x.index_add(0, index, y, alpha=alpha))]

    args = rand(40, dtype=torch.bool), rand(40, dtype=torch.bool), picks(40, 40)
    check(fn, *args, runs="row_walk")


def test_a_shifted_bool_is_filled_with_false():
    def fn(flag, flags):
        lone = ops.scan(flag, 0, exclusive=True)
        return lone[flags.long() * 0], F.pad(flag, (39, 0)).cumsum(0) + flags

    check(fn, torch.zeros(1, dtype=torch.bool, device=DEVICE), picks(2, 40), runs="row_walk")
