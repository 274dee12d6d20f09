"""Bad input is an error that names its cause, and writes nothing out of bounds."""

import pytest
import torch
from support.harness import DEVICE, picks, plugged, python, rand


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
