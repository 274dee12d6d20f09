"""Bad input is an error that names its cause, and writes nothing out of bounds."""

import operator

import pytest
import torch
from support.harness import DEVICE, check, compare, picks, plugged, python, rand

from inductor_addplug import ops


def add_rows(base, index, rows):
    return base.index_add(0, index, rows)


def scatter_rows(base, index, rows):
    return base.scatter_add(0, index[:, None].expand_as(rows), rows)


def put_rows(base, index, rows):
    return base.index_put((index,), rows, True)


def gather_rows(base, index, rows):
    return base.index_add(0, index.clamp(0, 8), base[index])


def put_cells(base, index, rows):
    return base.index_put((index * 0, index), rows[:, 0], True)


# The function, the bad index, the width, and whether algorithms are deterministic.
BAD_INDICES = {
    "negative_index_add": (add_rows, -3, 4, False),
    "past_the_end_atomics": (add_rows, 9, 3, False),
    "past_the_end_counting": (add_rows, 9, 128, False),
    "past_the_end_sorting": (add_rows, 9, 128, True),
    "past_the_end_private": (add_rows, 9, 1, True),
    "past_the_end_matching": (add_rows, 9, 2, False),
    "beyond_32_bits": (add_rows, 2**32 + 1, 128, False),
    "negative_scatter_add": (scatter_rows, -1, 128, False),
    "before_the_start_index_put": (put_rows, -10, 4, False),
    "in_the_second_index_only": (put_cells, 4, 4, False),
    "in_a_fused_gather": (gather_rows, 9, 128, False),
}


def run_with_bad_index(name):
    fn, bad, width, deterministic = BAD_INDICES[name]
    options = {"addplug.force": "matching" not in name}
    options["assert_indirect_indexing"] = "gather" in name  # our own checks do not depend on it
    torch.use_deterministic_algorithms(deterministic)
    index = picks(4, 512)
    index[345] = bad
    plugged(fn, options=options)(rand(9, width), index, rand(512, width)).cpu()


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_out_of_range(name):
    if DEVICE == "cpu":
        with pytest.raises(Exception, match="index out of bounds"):
            run_with_bad_index(name)
    else:  # a device-side assertion ends the CUDA context
        done = python("-c", f"import test_bad_input as t; t.run_with_bad_index({name!r})")
        assert done.returncode != 0
        assert "index out of bounds" in done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_index_add_does_not_broadcast_its_source(shape, dtype):
    with pytest.raises(RuntimeError, match=r"source.*shape"):
        plugged(add_rows)(rand(9, 4, dtype=dtype), picks(9, 4), rand(*shape, dtype=dtype))


def test_index_put_values_must_broadcast():
    with pytest.raises(RuntimeError, match=r"shape mismatch|broadcast"):
        plugged(put_rows)(rand(9, 4), picks(9, 5), rand(3, 4))


def test_no_index_fits_an_empty_dimension():
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        plugged(add_rows)(rand(0, 4), picks(1, 2), rand(2, 4))


def test_logcumsumexp_rejects_integers():
    with pytest.raises(RuntimeError, match="uint8"):
        plugged(lambda n: n.logcumsumexp(-1))(rand(dtype=torch.uint8))


@pytest.mark.parametrize(
    ("fn", "dtype", "index_type", "message"),
    [
        (put_rows, torch.int64, torch.int64, "must have the target's dtype"),
        (add_rows, torch.float64, torch.int64, "must have the target's dtype"),
        (add_rows, torch.bfloat16, torch.int64, "dtype|scalar type"),
        (add_rows, torch.float32, torch.int16, "int64 or int32"),
        (add_rows, torch.float32, torch.uint8, "int64 or int32"),
    ],
)
def test_dtypes_are_checked_as_in_eager(fn, dtype, index_type, message):
    args = rand(9, 4, dtype=dtype), picks(2, 9, dtype=index_type), rand(9, 4)
    with pytest.raises((RuntimeError, IndexError)):
        fn(*(arg.cpu() for arg in args))
    with pytest.raises(RuntimeError, match=message):
        plugged(fn)(*args)


UPDATES = {
    "add_": lambda target, index, rows: target.add_(rows[0]),
    "iadd": lambda target, index, rows: operator.iadd(target, rows[0]),
    "index_add_": lambda target, index, rows: target[1:].index_add_(0, index, rows),
    "index_reduce_": lambda target, index, rows: target.index_reduce_(0, index, rows, "amax"),
    "scatter_add_": lambda target, index, rows: target.scatter_add_(0, index.expand(4, 4), rows),
    "fetch_add": ops.fetch_add,
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", UPDATES)
def test_an_expanded_tensor_cannot_be_updated(name, dynamic):
    def fn(row, index, rows):
        return UPDATES[name](row.expand(9, -1), index, rows)

    for run in (fn, plugged(fn, dynamic=dynamic)):
        with pytest.raises(RuntimeError, match=r"single memory location|must not be expanded"):
            run(rand(1, 4), picks(8, 4), rand(4, 4))


@pytest.mark.parametrize(
    "target",
    [
        lambda row: row.expand(9, -1).clone(),
        lambda row: row.expand(9, -1)[3:4],
        lambda row: row.expand(9, -1).select_scatter(row[0] * 2, 0, 1),
        lambda row: row.expand(9, -1).select_scatter(row[0] * 2, 0, 1)[:5],
    ],
    ids=["copy", "one_row", "false_stride", "view_of_a_false_stride"],
)
def test_a_tensor_that_only_looks_expanded_can_be_updated(target):
    def fn(row, index, rows):
        return target(row * 3).index_add_(0, index, rows) * 2

    check(fn, rand(1, 4), picks(1, 7), rand(7, 4), runs="atomic_rows")


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    "update",
    [
        lambda x, index, rows: x[1:].add_(rows),
        lambda x, index, rows: x.index_add_(0, index, rows),
        lambda x, index, rows: x.index_put_((index,), rows, True),
        lambda x, index, rows: x.index_reduce_(0, index, rows, "amax"),
        lambda x, index, rows: x.scatter_add_(0, index[:, None].expand_as(rows), rows),
    ],
    ids=["add_", "index_add_", "index_put_", "index_reduce_", "scatter_add_"],
)
def test_an_operand_that_overlaps_its_target_is_read_before_the_update(update):
    """Eager refuses these. They keep the meaning that stock gives them."""
    x, index = rand(700, 8), picks(700, 699)
    compiled = plugged(lambda x, index: update(x, index, x[:-1]))
    run = compare(compiled, lambda x, index: update(x, index, x[:-1].clone()), (x, index))
    assert run.templates
