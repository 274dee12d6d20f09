"""A dynamic graph serves every size, by the kernels that each call chooses."""

import contextlib
import math
import re
from unittest.mock import patch

import pytest
import torch
from support.bounds import checked_accesses
from support.harness import (
    DEVICE,
    check,
    compare,
    compilations,
    picks,
    pinned,
    plugged,
    rand,
    skewed,
    with_card,
)
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

slow = pytest.mark.slow


@contextlib.contextmanager
def launched():
    """The templates that really run. A settled kernel is seen only while it is being watched."""
    names, run = [], CachingAutotuner.run

    def note(kernel, *args, **kwargs):
        names.extend(re.findall(r"addplug_(\w+)_", kernel.inductor_meta["kernel_name"]))
        return run(kernel, *args, **kwargs)

    with (
        patch.object(CachingAutotuner, "run", note),
        patch.object(torch.autograd.profiler, "_is_profiler_enabled", True),
    ):
        yield names


def templates_by_call(fn, calls, **how):
    """Each call is checked, and all share one graph."""
    compiled, before, found = plugged(fn, dynamic=True, **how), compilations(), []
    for args in calls:
        with launched() as names, checked_accesses():
            compare(compiled, fn, args, slack=20)
        found.append(names)
    assert compilations() == before + 1
    return found


def test_an_add_leaves_its_tiles_when_the_rows_get_narrow():
    calls = [(rand(3, width), rand(width)) for width in (512, 5, 1001)]
    found = templates_by_call(lambda x, bias: x + bias, calls)
    assert found == [["row_tiles"], ["flat_tiles"], ["row_tiles"]]


@pytest.mark.parametrize(
    ("dim", "shapes", "templates"),
    [
        (1, [(3, 70), (2, 33_001), (90, 5)], ["row_walk", "lookback", "row_walk"]),
        (0, [(2100, 8), (7, 21)], ["lookback", "column_walk"]),
    ],
)
def test_a_scan_looks_back_only_while_its_lanes_are_few_and_long(dim, shapes, templates):
    found = templates_by_call(lambda x: (x * 2).cumsum(dim) + 1, [[picks(9, *s)] for s in shapes])
    assert found == [["cellwise", one] if one == "lookback" else [one] for one in templates]


@slow
def test_no_alignment_of_two_sizes_takes_another_graph():
    calls = [[picks(9, 40, *image)] for image in [(16, 24), (12, 24), (13, 20), (13, 21), (8, 16)]]
    assert templates_by_call(lambda x: x.cumsum(0), calls) == [["column_walk"]] * len(calls)


def mean_of_neighbours(x, source, destination, weight):
    ones = x.new_ones(len(source))
    degree = x.new_zeros(len(x)).index_add(0, destination, ones).clamp(min=1)
    total = torch.zeros_like(x).index_add(0, destination, x[source] * weight[:, None])
    return (total / degree[:, None]).relu()


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_atomics_take_over_from_a_sort_that_no_longer_pays(dtype):
    def graph(nodes, edges, width):
        ends = picks(nodes, edges), skewed(nodes, edges)
        return rand(nodes, width, dtype=dtype), *ends, rand(edges, dtype=dtype)

    calls = [graph(20, 300, 128), graph(30, 4, 128), graph(21, 200, 136)]
    with with_card(python_launch=0, sort_latency=0.02, large_scatter_entries=0):
        wide, few, again = templates_by_call(mean_of_neighbours, calls, options={})
    assert wide == again and "sorted_segments" in wide and "atomic_rows" not in wide
    assert few.count("atomic_rows") == 2 and not {"counting_sort", "sorted_segments"} & set(few)


def histogram(bins, index, values):
    return bins.index_add(0, index, values)


@pytest.mark.parametrize("first", [0, pytest.param(1, marks=slow)], ids=["sparse", "dense"])
def test_an_update_in_place_sorts_only_while_its_entries_are_few(first):
    def update(table, index, values):
        table.index_add_(0, index, values)
        return table[:2] * 2

    sizes = [(900, 7), (11, 700)]
    calls = [(rand(rows, 3).half(), skewed(rows, n), rand(n, 3).half()) for rows, n in sizes]
    found = templates_by_call(update, [calls[first], calls[1 - first]], options={})
    assert found[first] == ["radix_sort", "sorted_segments"]
    assert found[1 - first] == ["cellwise", "atomic_rows", "cellwise"]


@slow
def test_an_update_with_one_entry_for_each_row_never_sorts():
    calls = [(rand(rows).half(), picks(rows, rows), rand(rows).half()) for rows in (9, 300)]
    found = templates_by_call(torch.Tensor.index_add_, [(a, 0, *b) for a, *b in calls], options={})
    assert all("atomic_rows" in names and "radix_sort" not in names for names in found)


@slow
@pytest.mark.parametrize("first", [(700, 50), (5, 900)], ids=str)
def test_repeatable_bits_do_not_depend_on_the_graph_that_serves_a_call(deterministic, first):
    sizes = [first, (8, 1030), (7, 200), (3, 40)]
    calls = [(rand(rows), picks(rows, entries), rand(entries)) for rows, entries in sizes]
    dynamic = plugged(histogram, dynamic=True)
    with launched() as names:
        results = [dynamic(*args) for args in calls]
    assert {"private_replicas", "sorted_segments"} <= set(names)
    torch.compiler.reset()
    for args, result in zip(calls[1:], results[1:], strict=True):
        assert torch.equal(plugged(histogram, dynamic=False)(*args), result)


@slow
def test_a_short_repeatable_sum_has_the_same_bits_in_one_launch(deterministic):
    args = rand(3, 40), picks(3, 60), rand(60, 40)
    whole = check(histogram, *args, runs="single_launch", options={})
    torch.compiler.reset()
    ordered = check(histogram, *args, runs="sorted_segments", options={}, dynamic=True)
    assert torch.equal(*whole.outputs, *ordered.outputs)


def test_a_repeatable_scan_takes_no_cached_plan_for_other_sizes(deterministic):
    def first_tile(length):
        torch.compiler.reset()
        run = check(lambda x: x.cumsum(1), rand(3, length), runs="row_walk", dynamic=True)
        return re.search(r"'STEPS': (\d+)", run.code)[1]

    assert (first_tile(40), first_tile(300)) == ("64", "512")


def test_a_launch_that_no_size_can_reach_is_left_out():
    def fn(x):
        # Lowering the pooling fixes the length, after the scan was planned for any.
        return x.cumsum(0), torch.nn.functional.adaptive_avg_pool2d(x[None], (3, 5))

    run = check(fn, picks(9, 57, 3).float(), runs="column_walk", dynamic=True)
    assert "_idle_" not in run.code


def test_replicas_shrink_as_the_bins_grow():
    calls = [(rand(rows), picks(rows, 6000), rand(6000)) for rows in (5, 3000)]
    with with_card(cheap_replica_cells=2000):
        found = templates_by_call(histogram, calls)
    assert found == [["atomic_rows", "partial_sums"]] * 2


@pytest.mark.parametrize("reduce", ["sum", "amin", "mean"])
def test_a_call_with_few_entries_fills_fewer_replicas(reduce):
    def fn(bins, index, values):
        return bins.scatter_reduce(0, index, values, reduce)

    sizes = [(40, 600), (40, 130), (900, 7)]  # They repay four replicas, two and one.
    calls = [(rand(rows).half(), picks(rows, count), rand(count).half()) for rows, count in sizes]
    found = templates_by_call(fn, calls, options=pinned("Atomics"))
    assert found == [["atomic_rows"]] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_base_with_several_dynamic_axes_is_read_without_divisions(dtype):
    args = rand(9, 3, 5, 7, dtype=dtype), picks(9, 11), rand(11, 3, 5, 7, dtype=dtype)
    run = check(histogram, *args, runs="atomic_rows", options={}, dynamic=True)
    assert not re.search(r"^ *tmp\d+ = tl\.load\([^\\\n]*//", run.code, re.M)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposing_add_that_tuning_cannot_undo_needs_fixed_sizes(deterministic, dynamic):
    with with_card(small_add_elements=0):
        args, template = (rand(40, 50), rand(50, 40)), None if dynamic else "row_tiles"
        check(lambda x, y: x + y.t(), *args, runs=template, options={}, dynamic=dynamic)


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=slow)])
def test_a_nan_of_either_sign_wins_an_atomic_on_the_result(reduce, dtype):
    base, values = rand(9, dtype=dtype), rand(600, dtype=dtype)
    index = picks(7, 600)
    base[0], base[1], base[8] = math.nan, -math.nan, -math.inf
    index[:2], values[0], values[1] = index.new_tensor([2, 3]), math.nan, -math.nan
    fn = lambda base, index, values: base.scatter_reduce(0, index, values, reduce)  # noqa: E731
    assert len(check(fn, base, index, values, runs="atomic_rows", options={}).kernels) == 2


@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_an_extreme_that_skips_its_ties_still_orders_the_two_zeros(reduce):
    winner = 0.0 if reduce == "amax" else -0.0
    base, values = rand(9).fill_(-winner), rand(600).fill_(winner)
    fn = lambda base, index, values: base.scatter_reduce(0, index, values, reduce)  # noqa: E731
    (result,) = check(fn, base, picks(9, 600), values, runs="atomic_rows", options={}).outputs
    assert torch.equal(result.signbit(), values[:9].signbit())


@pytest.mark.skipif(DEVICE != "cuda", reason="the interpreter has no C++ wrapper")
def test_a_cpp_wrapper_chooses_its_kernels_at_each_call():
    def fn(x, source, destination, weight, table):
        table.index_add_(0, destination, weight.to(table.dtype))
        return mean_of_neighbours(x, source, destination, weight), x.cumsum(0)

    def graph(nodes, edges, width):
        x, weight = picks(3, nodes, width).float(), picks(2, edges).float()
        return x, picks(nodes, edges), picks(nodes, edges), weight, weight.new_ones(nodes).half()

    compiled, before = plugged(fn, dynamic=True, options={"cpp_wrapper": True}), compilations()
    sizes = [(9000, 2**20, 128), (70_000, 40, 5), (30, 500, 21)]
    first, *_ = [compare(compiled, fn, graph(*call), slack=20) for call in sizes]
    assert compilations() == before + 1
    assert all(name in first.code for name in ("sorted_segments", "atomic_rows", "lookback"))


def test_the_status_of_a_heavy_repeatable_scan_has_room_for_its_small_tiles(deterministic):
    def fn(*xs):
        return math.prod(xs).cumsum(0)

    with with_card(sm_count=1), checked_accesses():
        check(fn, *(rand(33_000).sign() for _ in range(6)), runs="lookback")
