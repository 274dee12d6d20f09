"""The path that a GPU takes, on a driver that launches nothing. CI runs it on each tested torch."""

import json
import re

import pytest
from support.harness import python

from inductor_addplug.inductor.tuning import STOCK_KERNEL
from inductor_addplug.versions import is_before

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu_path")]
from_2_12 = pytest.mark.skipif(is_before("torch", "2.12"), reason="it came with torch 2.12")


@pytest.fixture(scope="module")
def found():
    done = python("-m", "support.gpu_path_cases", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def templates(names):
    return re.findall(r"triton_addplug_(\w+)_\d+", " ".join(names))


def test_the_first_call_tunes_and_the_second_launches_each_kernel_once(found):
    first, second = (templates(found["launchers"][call]) for call in ("first", "second"))
    assert sorted(second) == ["atomic_rows", "lookback"]
    assert all(first.count(template) > 2 for template in second)


def test_a_profiled_call_does_not_tune_again_after_another_graph_took_the_kernels(found):
    assert templates(found["launchers"]["profiled"]) == templates(found["launchers"]["second"])


@pytest.mark.parametrize(
    ("case", "is_tried", "wins"),
    [("at_floor", False, False), ("ours", True, False), ("stock", True, True)],
)
def test_stocks_add_is_tried_only_below_the_bandwidth_and_runs_if_it_is_faster(
    found, case, is_tried, wins
):
    first, second = found["stock_candidate"][case]
    assert (STOCK_KERNEL in first) == is_tried
    assert second == [STOCK_KERNEL] if wins else templates(second) == ["flat_tiles"]


def test_export_never_runs_a_scatter_on_made_up_indices(found):
    block = found["tuning_block"]
    assert set(templates(block["launched"])) == {"lookback"}
    calls = templates(re.findall(r"^ +call_(\w+)\(", block["code"], re.M))
    assert calls.count("counting_sort") == calls.count("sorted_segments") == 2
    assert block["code"].count("loadKernel(") > len(set(calls))


@from_2_12
def test_the_lazy_cpp_wrapper_calls_our_kernels(found):
    calls = re.findall(r"^ +call_(\w+)\(", found["cpp_wrapper"], re.M)
    assert {"atomic_rows", "lookback", "row_walk"} <= set(templates(calls))


def test_a_cpp_wrapper_gives_an_empty_grid_to_the_kernels_for_other_sizes(found):
    code = found["baked_choices"]
    assert set(templates(re.findall(r"^ +call_(\w+)\(", code, re.M))) >= {"lookback", "row_walk"}
    grids = re.findall(r"uint32_t grid_0 = (.*);", code)
    assert grids and all(re.search(r"[<>]=?.* \* \(", grid) for grid in grids)
    assert code.count("if (grid_0 == 0 ||") == len(grids)


def test_the_passes_of_a_long_radix_sort_share_one_downsweep(found):
    launched, code = found["radix_passes"].values()
    downsweeps = [name for name in launched if "downsweep" in name]
    assert len(downsweeps) == 3 and len(set(downsweeps)) == 1
    low_bits = re.findall(r"^ +call_\w+downsweep_\d+\(.*, (\d+)L*, (?:0|device)", code, re.M)
    assert low_bits == ["0", "8", "16"]


@from_2_12
def test_each_stream_orders_and_scans_for_itself(found):
    default, first, second = found["streams"]["scatters"]
    assert not default and first == second and "counting_sort" in first
    default, first, second = found["streams"]["scans"]
    assert not default and first == second and "lookback" in first


def test_a_kernel_names_no_card_where_one_rank_compiles_for_all(found):
    assert "None" in found["one_rank"]


def test_inductors_deterministic_option_stops_tuning(found):
    usual, deterministic = found["tuned_configs"]
    assert usual > 1 and deterministic == 1


def test_an_int32_index_is_widened_before_it_addresses_a_huge_result(found):
    kernel = found["int32_gather"]
    (index,) = re.findall(r"2048\*(tmp\d+)", kernel)
    (wrapped,) = re.findall(rf"{index} = tl.where\(\w+, \w+, (\w+)\)", kernel)
    assert re.search(rf"{wrapped} = \w+\.to\(tl.int64\)", kernel)


def test_an_arange_for_a_gather_is_made_on_the_gpu(found):
    assert "atomic_rows" in found["cpu_arange"] and "cpu" not in found["cpu_arange"]


def test_a_returned_view_gets_no_padding(found):
    assert found["returned_view"]["kernels"]
    assert "(1, 7, 2047), (14329, 2047, 1)" in found["returned_view"]["line"]
