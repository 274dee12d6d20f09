"""`segment_reduce` and its backward, and the backward of `repeat_interleave`."""

import math
import re
from functools import partial

import pytest
import torch
from support.bounds import checked_accesses
from support.harness import (
    DEVICE,
    FORCE,
    check,
    compare,
    compilations,
    decisions,
    picks,
    plugged,
    rand,
)

slow = pytest.mark.slow


def numbers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def in_aten(run):
    return re.findall(r"= torch\.ops\.aten\.(\w*segment\w+)", run.code)


def ties(*shape):
    return picks(3, *shape).float()


def test_a_weighted_sum_takes_one_pass_and_its_backward_none():
    def fn(x, weight, lengths):
        return torch.segment_reduce(x * weight, "sum", lengths=lengths, unsafe=True).relu()

    args = rand(12, 8), rand(12, 1), numbers([3, 0, 8, 1])
    run = check(fn, *args, runs="sorted_segments", grad=True, options={})
    assert run.templates == ["sorted_segments"] and not in_aten(run) and ".item()" not in run.code


def test_backward_reads_nothing_before_offsets_that_its_own_graph_pads():
    def fn(grad, x, ends):
        offsets = torch.nn.functional.pad(ends, (1, 0))
        return torch.ops.aten._segment_reduce_backward(grad, grad, x, "sum", offsets=offsets)

    with checked_accesses():
        assert not in_aten(check(fn, rand(3, 8), rand(12, 8), numbers([3, 3, 11]), runs=None))


@slow
@pytest.mark.parametrize(
    ("reduce", "initial"),
    [("sum", 2), ("mean", None), ("mean", 1.5), ("max", None), ("max", 1), ("min", None)],
)
def test_offsets_may_leave_entries_out_and_segments_empty(reduce, initial):
    def fn(x, offsets):
        return torch.segment_reduce(x, reduce, offsets=offsets[::2], initial=initial)

    x, offsets = ties(3, 14).T, numbers([2, 2, 7, 7, 8, 12], torch.int32).repeat_interleave(2)
    x[0, 0] = x[3, 1] = x[4, 1] = x[13, 2] = math.nan
    with checked_accesses():
        assert not in_aten(check(fn, x, offsets, runs="sorted_segments", grad=True))


@slow
@pytest.mark.parametrize(("reduce", "columns"), [("mean", (2, 3)), ("min", ())])
def test_each_batch_has_its_own_lengths(reduce, columns):
    def fn(x, lengths):
        return torch.segment_reduce(x, reduce, lengths=lengths, axis=1, initial=1)

    lengths = numbers([[4, 1], [0, 5], [3, 1]]).T
    with checked_accesses():
        run = check(fn, ties(2, 7, *columns), lengths, runs="sorted_segments", grad=True)
    assert not in_aten(run)


@slow
@pytest.mark.parametrize("columns", [(4,), ()])
def test_half_precision_is_rounded_once(columns):
    def fn(x, lengths):
        return torch.segment_reduce(x, "sum", lengths=lengths, unsafe=True)

    x = rand(900, *columns, dtype=torch.bfloat16).abs()
    runs = "sorted_segments" if columns else None
    check(fn, x, numbers([600, 300]), runs=runs, options={})


@slow
def test_a_computed_maximum_finds_its_winner():
    def fn(x, lengths):
        return torch.segment_reduce(x * 0.37, "max", lengths=lengths, unsafe=True)

    x = torch.randperm(36, device=DEVICE).view(9, 4).bfloat16()
    check(fn, x, numbers([4, 5]), runs="sorted_segments", grad=True, slack=2)


@slow
def test_one_graph_serves_other_sizes():
    def fn(x, lengths):
        return torch.segment_reduce(x, "max", lengths=lengths)

    compiled, before = plugged(fn, dynamic=True), compilations()
    first = compare(compiled, fn, (ties(9, 5), numbers([2, 0, 7])), grad=True)
    compare(compiled, fn, (ties(40, 3), numbers([9, 20, 0, 1, 10])), grad=True)
    assert "sorted_segments" in first.templates and compilations() == before + 1


def test_wrong_lengths_raise_an_error_that_can_be_caught():
    def fn(x, lengths):
        return torch.segment_reduce(x, "sum", lengths=lengths)

    compiled, x = plugged(fn, options={}), rand(6, 4)
    run = compare(compiled, fn, (x, numbers([2, 4])))
    assert "sorted_segments" in run.templates and run.code.count(".item()") == 1
    for wrong in ([2, 5], [2, 3], [-1, 7]):
        with checked_accesses(), pytest.raises(RuntimeError, match="the lengths must"):
            compiled(x, numbers(wrong))
    compare(compiled, fn, (x, numbers([6, 0])))


@slow
@pytest.mark.skipif(DEVICE != "cpu", reason="an assertion ends a GPU's context")
def test_unchecked_offsets_are_never_followed_out_of_the_data():
    compiled = plugged(lambda x, offsets: torch.segment_reduce(x, "sum", offsets=offsets))
    for wrong in ([0, 2, 7], [-1, 2, 6], [0, 4, 3]):
        with checked_accesses(), pytest.raises(Exception, match="outside the data"):
            compiled(rand(6, 4), numbers(wrong))


@slow
def test_offsets_that_are_computed():
    def fn(x):
        return torch.segment_reduce(x, "mean", offsets=3 * torch.arange(4, device=x.device))

    check(fn, rand(9, 4), runs="sorted_segments", grad=True)


@slow
def test_calls_with_one_lengths_share_their_offsets_and_their_search():
    def fn(x, lengths):
        pool = partial(torch.segment_reduce, reduce="sum", lengths=lengths, unsafe=True)
        return pool(x) * pool(x * x)

    with decisions() as found:
        run = check(fn, rand(9, 4), numbers([2, 0, 7]), runs="sorted_segments", grad=True)
    assert sum(site.template == "row_walk" for site in found.sites) == 2  # forward and backward
    assert run.code.count("bucketize_binary_search(") == 1


@slow
def test_the_backward_of_repeat_interleave():
    def fn(x, lengths):
        return x.repeat_interleave(lengths, 0, output_size=40)

    options = {**FORCE, "addplug._strategy": "Segments"}
    check(fn, rand(3, 8), numbers([9, 0, 31]), runs="sorted_segments", grad=True, options=options)


@slow
@pytest.mark.parametrize(
    ("reduce", "shape", "options", "reason"),
    [
        ("prod", (6, 4), FORCE, "'prod' is not supported"),
        ("sum", (6,), {}, "many threads"),
        ("sum", (6, 4), {"triton.cudagraphs": True}, "unsafe=True"),
    ],
)
def test_what_is_left_to_aten_has_a_reason(reduce, shape, options, reason):
    def fn(x, lengths):
        return torch.segment_reduce(x, reduce, lengths=lengths)

    with decisions() as found:
        check(fn, rand(*shape), numbers([2, 4]), runs=None, options=options)
    (site,) = found.sites
    assert reason in site.reason
