"""Scatters of gathered rows: attention heads, lazy tables, and what backward keeps."""

import pytest
import torch
import torch.nn.functional as F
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
)

NODES, EDGES = 6, 70


def edges(nodes=NODES, count=EDGES):
    return picks(nodes, count), skewed(nodes, count)


def attend(x, weight, src, dst):
    return torch.zeros_like(x).index_add(0, dst, weight[..., None] * x[src])


def attend_flat(x, weight, src, dst):
    messages = (weight[..., None] * x[src]).flatten(1)
    return x.new_zeros(len(x), messages.shape[1]).index_add(0, dst, messages)


def attend_stored(x, weight, src, dst):
    return x.new_zeros(NODES, *x.shape[1:]).index_add(0, dst, weight[..., None] * x)


def saved_by(fn, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        plugged(fn)(*args)
    return saved


@pytest.mark.parametrize(
    ("fn", "rows", "heads", "width", "groups"),
    [
        (attend, NODES, 3, 40, 3),
        (attend, NODES, 2, 72, 2),
        (attend, NODES, 40, 3, 1),
        (attend_flat, NODES, 4, 32, 4),
        (attend_stored, EDGES, 4, 32, 4),
    ],
)
def test_a_weight_for_each_head(fn, rows, heads, width, groups):
    args = rand(rows, heads, width), rand(EDGES, heads), *edges()
    run = check(fn, *args, runs="sorted_segments")
    assert f"heads: tl.constexpr = {groups}\n" in run.code


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 24), (torch.float32, 45), (torch.float64, 4)], ids=str
)
def test_a_sum_over_each_head_shares_the_gather(dtype, width):
    def fn(x, y, src, dst):
        rows = x[src]
        return torch.zeros_like(x).index_add(0, dst, rows), (rows * y[dst].exp()).sum(-1)

    args = (rand(NODES, 3, width, dtype=dtype) for _ in range(2))
    check(fn, *args, *edges(), runs="sddmm")


def test_two_scatters_group_one_weight_differently():
    def fn(x, y, weight, src, dst):
        return attend(x, weight, src, dst), attend(y, weight[:, :2], src, dst)

    args = rand(NODES, 4, 32), rand(NODES, 2, 64), rand(EDGES, 4), *edges()
    check(fn, *args, runs="sorted_segments")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_backward_gathers_again_in_place_of_saving(dynamic):
    args = rand(NODES, 4, 32), rand(EDGES, 4), *edges()
    run = check(attend, *args, runs="sorted_segments", grad=True, dynamic=dynamic)
    assert "sddmm" in run.templates or dynamic  # it needs heads of a fixed width
    x, weight, src, dst = args
    saved = saved_by(attend, x.requires_grad_(), weight.requires_grad_(), src, dst)
    # The table is copied, since eager would let the caller change it before backward.
    (copy,) = [t for t in saved if t.data_ptr() not in {arg.data_ptr() for arg in args}]
    assert len(saved) == len(args) and torch.equal(copy, x)


@pytest.mark.parametrize("table", [lambda x: x, torch.sin], ids=["itself", "derived"])
def test_an_input_that_forward_overwrites_is_not_gathered_again(table):
    def fn(x, weight, src, dst):
        result = attend(table(x), weight, src, dst)
        x.add_(1)
        return result

    x, weight, (src, dst) = rand(NODES, 4, 32), rand(EDGES, 4).requires_grad_(), edges()
    want = table(x)[src].sum(-1)
    (got,) = torch.autograd.grad(plugged(fn)(x, weight, src, dst).sum(), weight)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("table", "is_stored"),
    [(lambda x, y: x * y, True), (lambda x, y: x * y[:, :1], False)],
    ids=["two tables", "a scale for each row"],
)
def test_a_table_is_stored_if_that_halves_the_gathering(table, is_stored):
    def fn(x, y, src, dst):
        return x.new_zeros(4, 128).index_add(0, dst, table(x, y)[src])

    args = rand(NODES, 128), rand(NODES, 128), picks(NODES, EDGES), picks(4, EDGES)
    run = check(fn, *args, runs="sorted_segments")
    assert (f"{DEVICE}(({NODES}, 128)," in run.code) == is_stored


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.slow
def test_batches_of_changing_size_compile_twice(repeatable):
    def fn(x, weight, src, dst):
        return attend(x, weight, src, dst).relu()

    torch.use_deterministic_algorithms(repeatable)
    compiled, before = plugged(fn), compilations()
    for nodes, count in [(3, 20), (5, 31), (8, 64), (7, 3), (4, 100)]:
        compare(compiled, fn, (rand(nodes, 2, 64), rand(count, 2), *edges(nodes, count)))
    assert compilations() - before == 2


@pytest.mark.parametrize("along", [0, 1])
def test_a_lazy_concatenation_is_read_only_where_each_part_lies(along):
    def fn(x, src, dst, first, second):
        src, dst = (F.pad(index, (0, 4), value=2) for index in (src, dst))
        padded = F.pad(first, (0, 0, 0, 4)) if along == 0 else F.pad(second, (0, 3))
        return x.index_add(0, dst, x[src] * x[dst] * padded)

    args = rand(9, 16), picks(9, 150), picks(9, 150), rand(150, 16), rand(154, 13)
    with checked_accesses():
        check(fn, *args, runs="sorted_segments", options=pinned("Segments"), slack=4)


def test_a_value_may_be_read_both_inside_and_outside_a_branch():
    def fn(x, src, dst, weight):
        spread = weight[:, None].expand(-1, 13)
        return x.index_add(0, dst, x[src] * weight[:, None] + F.pad(spread, (0, 3)))

    args = rand(9, 16), picks(9, 150), picks(9, 150), rand(150)
    check(fn, *args, runs="sorted_segments", options=pinned("Segments"), slack=4)
