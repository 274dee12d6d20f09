"""What an H100 would be given, read from sm_90 binaries that are compiled with no GPU."""

import json
import re
from importlib.metadata import version

import pytest
from support.gpu_code_cases import CASES
from support.harness import python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu_code")]

SHARED_BYTES = 232_448
IS_TRITON_3_6 = version("triton").startswith("3.6.")
# Later assemblers spill a word or two of their own accord, to fit one more program on a core.
SPILLS = 0 if IS_TRITON_3_6 else 4
SORT_SPILLS = 16  # Its registers are capped, so that the card holds all its programs at once.
# Launches in all, and the kernel that does the work.
EXPECTED = {
    "odd_add": (1, "flat_tiles"),
    "odd_rows": (1, "flat_tiles"),
    "dynamic_rows": (1, "row_tiles"),
    "transposed_add": (1, "row_tiles"),
    "concatenated_add": (1, "flat_tiles"),
    "graph": (3, "sorted_segments"),
    "dynamic_graph": (3, "sorted_segments"),
    "narrow_graph": (3, "atomic_rows"),
    "attention": (3, "sorted_segments"),
    "small_scatter": (1, "single_launch"),
    "one_entry": (1, "single_launch"),
    "few_entries_of_bytes": (1, "single_launch"),
    "columns": (1, "column_walk"),
    "dynamic_columns": (1, "column_walk"),
    "many_loads": (1, "column_walk"),
    "heavy_columns": (1, "column_walk"),
    "heavy_flat": (2, "lookback"),
    "reversed_rows": (1, "row_walk"),
    "flat": (2, "lookback"),
    "recurrence": (1, "column_walk"),
}


def compile_offline(*repeatable):
    script = "-m", "support.gpu_code_cases", *repeatable
    done = python(*script, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def compiled():
    return compile_offline()


def main_binaries(compiled, case):
    (binaries,) = [
        found for name, found in compiled[case]["binaries"].items() if EXPECTED[case][1] in name
    ]
    return binaries


@pytest.mark.parametrize("case", CASES)
def test_launch_count(compiled, case):
    assert len(compiled[case]["launches"]) == EXPECTED[case][0], compiled[case]["launches"]


@pytest.mark.parametrize("case", CASES)
def test_every_config_fits_the_card_without_spills(compiled, case):
    for name, binaries in compiled[case]["binaries"].items():
        for binary in binaries:
            spills = SORT_SPILLS if "_sort_" in name else SPILLS
            assert binary["shared"] <= SHARED_BYTES and binary["spills"] <= spills, (name, binary)


@pytest.mark.parametrize("case", [case for case in CASES if EXPECTED[case][1] != "single_launch"])
def test_the_main_kernel_moves_sixteen_bytes_a_thread(compiled, case):
    for binary in main_binaries(compiled, case):
        accesses = binary["accesses"]
        assert "LDG128" in accesses and accesses.keys() & {"STG128", "REDG128"}, binary


def test_each_wait_for_other_programs_acquires_their_stores(compiled):
    (sort,), sums = compiled["graph"]["binaries"].values()
    assert sort["acquires"] >= 2 and all(binary["acquires"] for binary in sums)


def test_the_radix_sorts_take_few_launches_and_acquire_what_they_wait_for():
    in_one, in_passes = compile_offline("dynamic_graph", "narrow_graph").values()
    assert (len(in_one["launches"]), len(in_passes["launches"])) == (3, 8)
    (sort,), _ = in_one["binaries"].values()
    assert sort["acquires"] >= 3
    for name, binaries in in_passes["binaries"].items():
        assert "upsweep" in name or binaries[0]["acquires"], name


def test_kernels_compile_while_the_next_are_written(compiled):
    assert compiled["late"] and not any(compiled["late"])


@pytest.mark.skipif(not IS_TRITON_3_6, reason="the fault was seen only there")
def test_no_overflow_runs_from_an_unused_lane_into_an_address(compiled):
    binaries = [binary for found in compiled["heads"]["binaries"].values() for binary in found]
    assert binaries and not any(binary["widens_an_overflow"] for binary in binaries)


@pytest.mark.parametrize("case", ["graph", "dynamic_graph", "narrow_graph"])
def test_messages_are_never_stored(compiled, case):
    edges, width = CASES[case][1][1].numel(), CASES[case][1][0].shape[1]
    shapes = compiled[case]["allocations"]
    assert shapes
    assert not any(
        re.fullmatch(rf"({edges}|s\d+), ({width}|s\d+)", shape) for shape in shapes[:-1]
    ), shapes


def test_an_h100_adds_four_columns_with_one_atomic(compiled):
    (binaries,) = compiled["narrow_graph"]["binaries"].values()
    assert {binary["atomic_columns"] for binary in binaries} == {4}
