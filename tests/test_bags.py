"""The forward of `embedding_bag`. Its backward is among the spellings of a scatter."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, FORCE, check, generated_code, picks, plugged, python, rand

import inductor_addplug

LOOKUPS = 50


def offsets(*values, dtype=torch.int64):
    return torch.tensor(values, device=DEVICE, dtype=dtype)


def bag(mode="sum", **options):
    return lambda table, ids, starts=None: F.embedding_bag(ids, table, starts, mode=mode, **options)


@pytest.mark.parametrize(
    ("mode", "dtype", "index_type", "dynamic"),
    [
        ("sum", torch.float32, torch.int64, False),
        ("mean", torch.bfloat16, torch.int32, False),
        ("mean", torch.float64, torch.int64, True),
    ],
    ids=str,
)
def test_ragged_and_empty_bags(mode, dtype, index_type, dynamic):
    starts = offsets(0, 0, 3, 3, 44, LOOKUPS, dtype=index_type)
    args = rand(9, 20, dtype=dtype), picks(9, LOOKUPS, dtype=index_type), starts
    run = check(bag(mode), *args, runs="sorted_segments", dynamic=dynamic)
    assert "_embedding_bag_forward_only.default(" not in run.code


def test_bags_of_one_size_fuse_with_what_follows():
    def fn(table, ids):
        return bag()(table, ids).relu()

    args = rand(20, 9).t(), picks(9, 6, 5)
    check(fn, *args, runs="sorted_segments")
    (site,) = inductor_addplug.explain(fn, options=FORCE)(*args).sites
    assert "relu" in site.fused


def test_what_atens_backward_reads():
    table, ids, starts = rand(9, 4), picks(9, LOOKUPS), offsets(0, 0, 7, 30)
    results = torch.ops.aten._embedding_bag(table, ids, starts, False, 1)
    ours = plugged(lambda: torch.ops.aten._embedding_bag(table, ids, starts, False, 1))()
    torch.testing.assert_close(ours[:3], results[:3])


def test_the_last_bag_ends_where_this_devices_eager_ends_it():
    fn, args = bag(include_last_offset=True), (rand(9, 4), picks(9, LOOKUPS), offsets(0, 7, 30))
    with generated_code() as modules:
        torch.testing.assert_close(plugged(fn)(*args), fn(*args))
    assert "sorted_segments" in modules[0]


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_offsets_that_are_a_view_of_a_result(include_last_offset):
    def fn(table, ids, ends):
        starts = F.pad(ends, (2, 0))[1:]
        return bag(include_last_offset=include_last_offset)(table, ids, starts)

    args = rand(9, 4), picks(9, LOOKUPS), offsets(7, 7, 30, LOOKUPS)
    check(fn, *args, runs="sorted_segments", grad=True)


def run_bad(ids, starts):
    plugged(bag())(rand(9, 4), offsets(*ids), offsets(*starts)).cpu()


@pytest.mark.parametrize(
    ("ids", "starts", "message"),
    [
        ([1, 9, 2], [0, 2], "index out of bounds"),
        ([1, -1, 2], [0, 2], "index out of bounds"),
        ([1, 3, 2], [0, 2, 1], "offsets must"),
        ([1, 3, 2], [0, 4], "offsets must"),
        ([1, 3, 2], [-5, 2], "offsets must"),
    ],
)
def test_bad_input(ids, starts, message):
    if DEVICE == "cpu":
        with pytest.raises(Exception, match=message):
            run_bad(ids, starts)
    else:  # a device-side assertion ends the CUDA context
        done = python("-c", f"import test_bags; test_bags.run_bad({ids}, {starts})")
        assert done.returncode != 0
        assert message in done.stdout + done.stderr


def test_maxima_stay_with_stock():
    args = rand(9, 4), picks(9, 6, 5)
    check(bag("max"), *args, runs=None)
    (site,) = inductor_addplug.explain(bag("max"), options=FORCE)(*args).sites
    assert "sums and means" in site.reason
