"""Sums that read the same gathered rows in one pass, and sums over all entries."""

import pytest
import torch
from support.harness import check, picks, pinned, rand, skewed

NODES, EDGES = 9, 150


def graph(dtype=torch.float32):
    tables = rand(NODES, 2, 12, dtype=dtype), rand(NODES, 2, 12, dtype=dtype)
    return *tables, picks(NODES, EDGES), skewed(NODES, EDGES)


def passes(fn, *args, **kwargs):
    run = check(fn, *args, runs="sorted_segments", slack=4, options=pinned("Segments"), **kwargs)
    assert f"({EDGES}, 2, 12)" not in run.code
    return run.templates.count("sorted_segments")


@pytest.mark.parametrize(
    "dims, dtype", [(0, torch.float32), ((0, 2), torch.bfloat16), (None, torch.float64)]
)
def test_a_total_rides_in_the_pass_of_a_scatter(dims, dtype):
    def fn(x, y, src, dst):
        message = (x[src] + y[dst]).tanh()
        return y.index_add(0, dst, message), (message * x[src]).sum(dims)

    assert passes(fn, *graph(dtype)) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_total_with_no_scatter_is_split_into_runs(dynamic):
    def fn(x, y, src, dst):
        return (x[src] * y[dst]).sum(0, keepdim=True)

    assert passes(fn, *graph(), dynamic=dynamic) == 1


def test_totals_that_stock_splits_stay_with_stock():
    def fn(x, src, rows):
        return (x[src] * rows).sum(0), x[:, 0, 0][src].sum(), x[src].sum(1)

    x, _, src, _ = graph()
    check(fn, x, src, rand(EDGES, 2, 12), runs=None)


def test_reductions_of_one_message_share_a_pass():
    def fn(x, y, src, dst):
        message = x[src] * y[dst]
        kinds = "mean", "amax", "amin"
        return [y.index_reduce(0, dst, message, kind, include_self=False) + 1 for kind in kinds]

    assert passes(fn, *graph()) == 1


def test_a_sum_that_needs_another_has_its_own_pass():
    def fn(x, y, src, dst):
        message = x[src]
        return y.index_add(0, dst, message * y.index_add(0, dst, message)[dst])

    assert passes(fn, *graph()) == 2


def test_a_long_message_is_not_stored_for_two_passes():
    def fn(x, y, src, dst):
        message = (x[src] * y[dst] + x[dst]).exp().clamp(max=2)
        return x.index_add(0, dst, message), x.index_add(0, src, message)

    assert passes(fn, *graph()) == 2


@pytest.mark.parametrize("rows", [NODES, NODES + 3])
def test_a_negative_index_finds_its_own_row_only_in_a_table_of_the_same_length(rows):
    def fn(x, table, src, dst):
        return x.index_put((dst,), x[src] * table[dst], accumulate=True)

    x, _, src, dst = graph()
    assert passes(fn, x, rand(rows, 2, 12), src, dst - 4) == 1
