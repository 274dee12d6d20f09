"""Plans are pure, so they are checked for many sizes and cards with no device."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_addplug.add.plan import plan_add
from inductor_addplug.add.problem import AddProblem, OperandLayout
from inductor_addplug.hardware.targets import H100, WARP, Gpu
from inductor_addplug.report import Refusal
from inductor_addplug.scan.plan import CHUNK_UNIT, plan_scan
from inductor_addplug.scan.problem import ScanProblem
from inductor_addplug.scatter.plan import (
    Atomics,
    Count,
    PrivateReplicas,
    Segments,
    SingleLaunch,
    plan_in_place,
    plan_scatters,
)
from inductor_addplug.scatter.problem import ScatterProblem
from inductor_addplug.scatter.tiling import atomic_tiles
from inductor_addplug.settings import Settings

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
sizes = st.integers(0, 24).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))
A100 = Gpu(108, 166_912, 40 * 2**20, (8, 0))
T4 = Gpu(40, 65_536, 4 * 2**20, (7, 5))
cards = st.sampled_from([H100, A100, T4, Gpu(24, 101_376, 32 * 2**20, (8, 9))])
DEFAULT, DETERMINISTIC = Settings(), Settings(deterministic=True)
modes = st.sampled_from([DEFAULT, DETERMINISTIC])
SWEEP = range(10_000, 10**6, 2000)


def strategies(*problems, gpu=H100, settings=DEFAULT):
    return [type(plan) for plan in plan_scatters(problems, gpu, settings)]


def test_wide_rows_are_sorted_and_narrow_ones_are_not():
    assert strategies(ScatterProblem(10**5, 10**6, 256, torch.float32)) == [Segments]
    assert strategies(ScatterProblem(10**5, 10**6, 4, torch.float32)) == [Atomics]


def test_a_count_uses_an_ordering_only_if_there_is_one():
    count = ScatterProblem(10**5, 10**6, 1, torch.float32, counts=True)
    assert strategies(count) == [Atomics]
    assert strategies(count, ScatterProblem(10**5, 10**6, 256, torch.float32)) == [
        Count,
        Segments,
    ]


def test_a_cheap_launch_makes_a_smaller_sort_worth_while():
    def fewest_entries(launcher):
        settings = Settings(launcher=launcher)
        problems = (ScatterProblem(n // 12, n, 128, torch.float32, gathers=True) for n in SWEEP)
        return next(p.entries for p in problems if strategies(p, settings=settings) == [Segments])

    assert fewest_entries("cuda_graphs") < fewest_entries("cpp_wrapper") < fewest_entries("python")


def test_layers_that_share_a_sort_save_launches_at_any_size():
    layer = ScatterProblem(3000, 12_000, 64, torch.float32, gathers=True)
    assert strategies(layer) == [Atomics] and strategies(*[layer] * 6) == [Segments] * 6


def test_an_ordering_that_is_there_costs_nothing():
    layer = ScatterProblem(3000, 12_000, 64, torch.float32)
    (plan,) = plan_scatters([layer], H100, DEFAULT, has_ordering=True)
    assert isinstance(plan, Segments)


def test_short_batches_take_one_launch_however_many_there_are():
    tokens = ScatterProblem(50 * 200, 50 * 40, 768, torch.bfloat16, batches=50)
    assert strategies(tokens) == [SingleLaunch] != strategies(replace(tokens, batches=1))


@pytest.mark.parametrize("strategy", [Atomics, Segments, SingleLaunch])
def test_a_strategy_can_be_pinned(strategy):
    problem = ScatterProblem(100, 300, 16, torch.float32)
    assert strategies(problem, settings=Settings(strategy=strategy.__name__)) == [strategy]


def test_an_input_is_updated_in_place_unless_the_update_dwarfs_it():
    def in_place(rows):
        problem = ScatterProblem(rows, 10**6, 256, torch.float32)
        return plan_in_place(problem, *plan_scatters([problem], H100, DEFAULT), True, H100, DEFAULT)

    assert in_place(2 * 10**6).direct
    assert in_place(10**4) is None


@pytest.mark.parametrize(
    ("rows", "entries", "width", "in_place"),
    [
        (200, 3 * 10**6, 1, False),
        (200, 40_000, 1, True),
        (10**6, 3 * 10**6, 1, True),
        (50_000, 3 * 10**6, 3, False),
        (50_000, 3 * 10**6, 4, True),
    ],
)
def test_contended_and_odd_rows_keep_their_accumulators(rows, entries, width, in_place):
    problem = ScatterProblem(rows, entries, width, torch.float32)
    (plan,) = plan_scatters([problem], H100, DEFAULT)
    assert bool(plan_in_place(problem, plan, True, H100, DEFAULT)) == in_place


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 10, 17])
def test_a_narrow_sum_that_few_entries_contend_for_goes_straight_to_its_result(width):
    (plan,) = plan_scatters(
        [ScatterProblem(70_000, 1_200_000, width, torch.float32)], H100, DEFAULT
    )
    assert plan.direct


@pytest.mark.parametrize(
    "problem",
    [
        ScatterProblem(2000, 1_200_000, 1, torch.float32),
        ScatterProblem(70_000, 20_000_000, 1, torch.float32),
        ScatterProblem(70_000, 3_000_000, 3, torch.float32),
        ScatterProblem(70_000, 1_200_000, 8, torch.bfloat16),
    ],
    ids=["contended", "long", "padded", "needs_accumulators"],
)
def test_replicas_are_kept_where_they_pay_or_cost_little(problem):
    (plan,) = plan_scatters([problem], H100, DEFAULT)
    assert isinstance(plan, Atomics) and plan.replicas > 1


def test_a_large_table_is_not_copied_to_tune_its_atomics():
    def tiles(rows):
        return atomic_tiles(ScatterProblem(rows, 10**6, 4, torch.float32), H100, 4, True, tune=True)

    assert (len(tiles(10**5)), len(tiles(10**8))) == (2, 1)


def test_private_replicas_grow_with_the_entries():
    histogram = ScatterProblem(100, 3 * 10**7, 1, torch.float32)
    (plan,) = plan_scatters([histogram], H100, DETERMINISTIC)
    assert isinstance(plan, PrivateReplicas) and histogram.entries <= 1024 * plan.replicas


def test_a_small_cache_changes_what_counts_as_cached():
    small_cache = replace(H100, l2_bytes=4 * 2**20)
    table = ScatterProblem(20_000, 10**6, 128, torch.float32)  # It takes 10 MB.
    tiles = [atomic_tiles(table, gpu, 128, True, tune=True) for gpu in (H100, small_cache)]
    assert [tile["COLUMNS"] for tile, *_ in tiles] == [128, 32]

    # Four replicas of these accumulators take 18 MB.
    narrow = ScatterProblem(140_000, 3 * 10**6, 8, torch.bfloat16)
    plans = [plan_scatters([narrow], gpu, DEFAULT) for gpu in (H100, small_cache)]
    assert [plan.replicas for (plan,) in plans] == [4, 1]

    # Atomics that miss the cache cost more, so the sort wins sooner.
    near_even = ScatterProblem(100_000, 2 * 10**7, 36, torch.float32)
    assert [strategies(near_even, gpu=gpu) for gpu in (H100, small_cache)] == [
        [Atomics],
        [Segments],
    ]


def test_rows_are_padded_only_for_vector_atomics():
    points = ScatterProblem(70_000, 3 * 10**6, 3, torch.float32)
    plans = [plan_scatters([points], gpu, DEFAULT) for gpu in (H100, A100)]
    assert [plan.direct for (plan,) in plans] == [False, True]


@pytest.mark.parametrize(
    "rows, columns, is_taken", [(2, 2, False), (3, 4096, False), (64, 32, True)]
)
def test_a_transposing_add_must_fill_its_tiles(rows, columns, is_taken):
    layouts = (rows * columns, columns, 1), (rows * columns, 1, rows)
    problem = AddProblem((2**20, rows, columns), tuple(OperandLayout(one, 4) for one in layouts))
    assert isinstance(plan_add(problem, H100, DEFAULT), Refusal) != is_taken


def test_fewer_sms_need_fewer_rows_to_be_busy():
    rows = ScanProblem(outer=100, length=10**6, inner=1, itemsize=4)
    assert [plan_scan(rows, gpu, DEFAULT).template for gpu in (H100, T4)] == [
        "lookback",
        "row_walk",
    ]
    assert [gpu.resident_programs for gpu in (H100, T4)] == [132 * 32, 40 * 16]


@seeded
@given(
    sizes,
    sizes,
    sizes,
    st.sampled_from([torch.float32, torch.bfloat16]),
    cards,
    modes,
    st.booleans(),
)
def test_scatter_plans_keep_the_guarantees(rows, entries, width, dtype, gpu, mode, fixed):
    problem = ScatterProblem(rows, entries, width, dtype, fixed_rows=fixed)
    (plan,) = plan_scatters([problem], gpu, mode)
    for chosen in filter(None, [plan, plan_in_place(problem, plan, True, gpu, mode)]):
        assert not (getattr(chosen, "direct", False) and dtype == torch.bfloat16)
        assert (getattr(chosen, "replicas", 1) - 1) * rows * width <= 2**23
        if mode.deterministic:
            assert not isinstance(chosen, Atomics) and not getattr(chosen, "tune", False)


@seeded
@given(
    sizes,
    sizes,
    sizes,
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 9),
    st.integers(0, 64),
    cards,
    modes,
)
def test_scan_tiles_are_legal(outer, length, inner, itemsize, words, loaded, gpu, mode):
    plan = plan_scan(ScanProblem(outer, length, inner, itemsize, words), gpu, mode)
    if isinstance(plan, Refusal):
        assert not mode.deterministic
        return
    tiles = plan.tiles(loaded)
    assert len(tiles) == 1 or not mode.deterministic
    for tile in tiles:
        assert all(size.bit_count() == 1 for name, size in tile.items() if name != "STAGES")
        steps = tile.get("STEPS") or tile["STRIPS"] * tile["DEPTH"]
        assert steps % plan.vector == 0 and tile.get("DEPTH") == tiles[0].get("DEPTH")
        assert (tile.get("STAGES", 1) - 1) * tile["LANES"] * steps * loaded <= gpu.shared_bytes
        assert plan.chunks == 1 or CHUNK_UNIT % steps == 0
        assert "WINDOW" not in tile or tile["WINDOW"] >= tile["THREADS"] == tile["num_warps"] * WARP
