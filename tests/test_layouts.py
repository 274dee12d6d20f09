"""Sites whose neighbours lie otherwise in memory, or that stock would fuse with a reduction."""

import pytest
import torch
from support.harness import (
    FORCE,
    check,
    compare,
    decisions,
    picks,
    plugged,
    rand,
    skewed,
    with_card,
)


@pytest.fixture(autouse=True)
def as_if_large():
    with with_card(stock_loop_elements=0, small_scan_elements=0, single_launch_entries=0):
        yield


def turned(entries, dtype=torch.float32):
    """Its last two axes lie the other way round."""
    return rand(entries, 40, 12, dtype=dtype).transpose(1, 2)


def weighted_sum(table, index, x, y):
    return table.index_add(0, index, x * y)


def left_to_stock(fn, *args, reason, **kwargs):
    with decisions() as found:
        run = check(fn, *args, runs=None, options={}, **kwargs)
    assert any(reason in site.reason for site in found.sites), found.sites
    return run


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8], ids=str)
def test_atomics_over_mixed_layouts_take_stocks_tiles(dtype, dynamic):
    table, x = rand(7, 12, 40, dtype=dtype), rand(20, 12, 40, dtype=dtype)
    args = table, picks(7, 20), x, turned(20, dtype)
    left_to_stock(weighted_sum, *args, reason="differ in layout", dynamic=dynamic)


def test_half_precision_rounds_once_in_stocks_tiles():
    def count(table, index, ones):
        return table.index_add(0, index, ones)

    ones = torch.ones_like(turned(600, torch.bfloat16))  # In bf16, 256 + 1 is 256.
    args = torch.zeros_like(ones[:2]).contiguous(), picks(1, 600), ones
    left_to_stock(count, *args, reason="differ in layout")


def test_a_batched_scatter_in_stocks_tiles():
    def merge(table, index, x):
        return table.scatter_add(1, index[..., None].expand_as(x), x)

    args = rand(3, 9, 64), picks(9, 3, 20), rand(3, 64, 20).mT
    left_to_stock(merge, *args, reason="differ in layout")


def test_an_input_is_updated_in_stocks_tiles_from_its_own_rows():
    def update(table, index, y):
        table.index_add_(0, index, table[index] * y)
        return table.amax()

    left_to_stock(update, rand(7, 12, 40), skewed(7, 20), turned(20), reason="differ in layout")


def test_a_scatter_shares_a_kernel_with_a_reduction_over_its_messages():
    def fn(table, index, x):
        return table.index_add(0, index, x * 2), (x * 2).sum(-1)

    run = left_to_stock(fn, rand(7, 64), picks(7, 40), rand(40, 64), reason="with a reduction")
    assert len(run.kernels) == 2  # One copies the table.


def test_integers_keep_our_template_beside_a_reduction():
    def fn(table, index, x):
        return table.index_add(0, index, x * 2), (x * 2).sum(-1)

    table, x = (rand(rows, 64, dtype=torch.int64) for rows in (7, 40))
    check(fn, table, skewed(7, 40), x, runs="atomic_rows", options={})


@pytest.mark.parametrize(
    "fn",
    [
        lambda table, index, x, y: table.index_add(0, index, x * y[:, :1]),
        lambda table, index, x, y: (table.index_add(0, index, x)[index] * x).sum(-1),
        lambda table, index, x, y: table.index_reduce(0, index, x * y, "amax"),
    ],
    ids=["a small operand", "a reduction that must wait", "a maximum"],
)
def test_near_misses_keep_our_template(fn):
    args = rand(7, 12, 40), picks(7, 20), rand(20, 12, 40), turned(20)
    check(fn, *args, runs="atomic_rows", options={})


@pytest.mark.parametrize("options", [FORCE, {"assert_indirect_indexing": False}], ids=str)
def test_our_template_serves_if_forced_or_if_stock_would_not_check_the_index(options):
    args = rand(7, 12, 40), picks(7, 20), rand(20, 12, 40), turned(20)
    check(weighted_sum, *args, runs="atomic_rows", options=options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion ruins the context")
@pytest.mark.parametrize("bad", [-1, 7])
def test_a_bad_index_is_an_error_in_stocks_tiles(bad):
    index = picks(7, 20).index_fill(0, torch.tensor(3), bad)
    with pytest.raises(Exception, match="index out of bounds"):
        plugged(weighted_sum, options={})(rand(7, 12, 40), index, rand(20, 12, 40), turned(20))


@pytest.mark.parametrize(
    "scan", [lambda x: x.cumsum(1), lambda x: x.cummax(1).values], ids=["cumsum", "cummax"]
)
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 1, 0)], ids=str)
def test_a_scan_stores_its_result_transposed(scan, order):
    def fn(x):
        return (scan(x) * 2).permute(order).contiguous().half()

    run = compare(plugged(fn), fn, [rand(3, 20, 40)])
    assert len(run.templates) == len(run.kernels) == 1


def test_a_scan_that_is_also_returned_keeps_its_own_layout():
    def fn(x):
        sums = x.cumsum(1)
        return sums, sums.mT.contiguous()

    check(fn, rand(3, 20, 40), runs="column_walk")


def test_a_scan_whose_operand_runs_along_a_third_axis_is_left_to_stock():
    def fn(x, y):
        return (x * y).cumsum(0)

    left_to_stock(fn, rand(20, 12, 40), turned(20), reason="differ in layout")
    torch.compiler.reset()
    check(fn, rand(20, 12, 40), rand(20, 12, 40), runs="column_walk", options={})


def test_a_scan_of_few_long_lanes_stays_along_memory():
    def fn(x):
        return x.cumsum(0).t().contiguous()

    with with_card(stock_row_length=64):
        assert len(check(fn, rand(200, 16), runs="column_walk").kernels) == 2
