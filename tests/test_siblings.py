"""Scatters that share a launch, tables of few rows, and batches that need no sort."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import DTYPES, check, picks, pinned, rand, skewed

from inductor_addplug.scatter import tiling

ATOMICS = pinned("Atomics")


def launches(fn, *args, **kwargs):
    run = check(fn, *args, runs="atomic_rows", options=ATOMICS, **kwargs)
    return run.templates.count("atomic_rows")


def into_zeros(index, rows, count=200):
    return rows.new_zeros(count, rows.shape[1]).index_add(0, index, rows)


def edges(width=3, dtype=torch.float32):
    return picks(200, 70), picks(200, 70), rand(70, width, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_scatters_into_one_target(dtype):
    def forces(i, j, f):
        return into_zeros(i, f).index_add(0, j, -f)

    assert launches(forces, *edges(dtype=dtype)) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_corners_of_a_grid_share_their_gradient(dynamic):
    def fn(table, cell, weight):
        return sum(
            table[(cell * 7 + corner) % 200] * weight[corner, :, None] for corner in range(4)
        )

    args = rand(200, 2), picks(200, 70), rand(4, 70)
    run = check(fn, *args, runs="atomic_rows", grad=True, options=ATOMICS, dynamic=dynamic, slack=4)
    assert run.templates.count("atomic_rows") == 1


def test_the_gradients_of_many_tables():
    def fn(ids, *tables):
        return sum(F.embedding(ids[:, n], table, 1) for n, table in enumerate(tables))

    sizes = 2, 5, 119, 300
    ids = torch.stack([skewed(size, 50) for size in sizes], 1)
    assert launches(fn, ids, *(rand(size, 36) for size in sizes), grad=True) == 1


APART = {
    "first_result_is_kept": lambda i, j, f: (a := into_zeros(i, f), a.index_add(0, j, f)),
    "second_reads_the_first": lambda i, j, f: (a := into_zeros(i, f)).index_add(0, j, a[i]),
    "first_is_the_message": lambda i, j, f: (a := into_zeros(i % 70, f, 70)).index_add(
        0, j % 70, a
    ),
    "other_messages": lambda i, j, f: (into_zeros(i, f), into_zeros(j, j[:, None].expand(70, 3))),
    "other_entries": lambda i, j, f: into_zeros(i, f) + into_zeros(j[:9], f[:9]),
    "other_reduction": lambda i, j, f: into_zeros(i, f).index_reduce(0, j, f, "amax"),
}


@pytest.mark.parametrize("name", APART)
def test_scatters_that_must_stay_apart(name):
    assert launches(APART[name], *edges()) == 2


NOT_ONE_SUM = {
    "scaled": lambda a, b: torch.add(a, b, alpha=2),
    "kept": lambda a, b: (a + b, b),
    "broadcast": lambda a, b: a[:1] + b,
    "doubled": lambda a, b: (a, b + b),
}


@pytest.mark.parametrize("name", NOT_ONE_SUM)
def test_results_that_are_not_simply_added_keep_their_own_targets(name):
    def fn(i, j, f):
        return NOT_ONE_SUM[name](into_zeros(i, f), into_zeros(j, f * 3))

    assert launches(fn, *edges()) == 1


@pytest.mark.parametrize("dtype", DTYPES[1::2], ids=str)
def test_a_table_of_few_rows_is_summed_in_registers(dtype):
    args = skewed(5, 70), rand(70, 33, dtype=dtype)
    run = check(lambda i, rows: into_zeros(i, rows, 5), *args, runs="atomic_rows", options=ATOMICS)
    assert "while highest" in run.code


def test_a_nan_stays_in_its_own_row():
    index, rows = skewed(5, 70), rand(70, 32)
    rows[3, 4], rows[9, 0] = torch.nan, torch.inf
    assert launches(lambda i, r: into_zeros(i, r, 5), index, rows) == 1


@pytest.mark.parametrize("is_sorted", [False, True])
def test_wide_runs_are_summed_in_a_thread(monkeypatch, is_sorted):
    monkeypatch.setattr(tiling, "candidates", lambda tiles, tune: tiles[-1:])
    index = skewed(200, 150).sort().values if is_sorted else picks(200, 150)
    uncached = {**ATOMICS, "fx_graph_cache": False}  # Its key lacks the tile.
    run = check(into_zeros, index, rand(150, 70), runs="atomic_rows", options=uncached)
    assert "'IN_THREAD': 1" in run.code


@pytest.mark.parametrize(("width", "spare"), [(1, 0), (70, 0), (5, 1)])
def test_each_batch_looks_through_its_own_entries(width, spare):
    """A base with spare batches has no batch axis, and then too many entries for one launch."""

    def merge(kept, index, merged):
        return kept.scatter_reduce(1, index[..., None].expand_as(merged), merged, "mean")

    args = rand(6 + spare, 4, width), picks(4, 6, 90), rand(6, 90, width)
    options = pinned("SingleLaunch")
    run = check(merge, *args, runs="sorted_segments" if spare else "single_launch", options=options)
    assert spare or len(run.kernels) == 1
