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
from inductor_addplug.scan.plan import plan_scan, stock_copes
from inductor_addplug.scan.problem import ScanProblem
from inductor_addplug.scan.tiling import HEAVIEST
from inductor_addplug.scatter.detour_plans import plan_with_detours
from inductor_addplug.scatter.plan import plan_in_place, plan_scatters
from inductor_addplug.scatter.plan_types import (
    Atomics,
    Count,
    PrivateReplicas,
    Segments,
    SingleLaunch,
    TouchedRows,
)
from inductor_addplug.scatter.problem import ScatterProblem
from inductor_addplug.scatter.tiling import atomic_tiles, segment_tiles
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


@seeded
@given(sizes, sizes, st.integers(1, 40), st.tuples(sizes, sizes, st.integers(1, 40)))
def test_the_sizes_of_a_call_alone_decide_whether_replicas_are_private(rows, entries, width, hints):
    call = ScatterProblem(rows, entries, width, torch.float32)
    is_private = strategies(call, settings=DETERMINISTIC) == [PrivateReplicas]
    loose = dict.fromkeys(["fixed_rows", "fixed_entries", "fixed_width"], False)
    (plan,) = plan_with_detours(
        [ScatterProblem(*hints, torch.float32, **loose)], H100, DETERMINISTIC
    )
    assert is_private == any(region.holds(call) for region in plan.detour.regions)


@seeded
@given(sizes, sizes, sizes, st.tuples(*[st.booleans()] * 4))
def test_a_repeatable_update_of_an_input_never_takes_an_order_by_its_sizes(
    rows, entries, width, flags
):
    traits = dict(zip(["fixed_rows", "fixed_entries", "fixed_width", "counts"], flags, strict=True))
    problem = ScatterProblem(rows, entries, width, torch.float32, **traits)
    (plan,) = plan_with_detours([problem], H100, DETERMINISTIC)
    has_own_order = isinstance(plan, PrivateReplicas | Count) or getattr(plan, "detour", None)
    assert not has_own_order or plan_in_place(problem, plan, True, H100, DETERMINISTIC)


def test_a_dynamic_sort_gives_way_to_atomics_only_far_from_its_sizes():
    loose = dict.fromkeys(["fixed_rows", "fixed_entries", "fixed_width"], False)
    now = ScatterProblem(10**5, 2 * 10**6, 256, torch.float32, **loose)
    (plan,) = plan_with_detours([now], H100, DEFAULT)

    def takes_detour(**sizes):
        return any(region.holds(replace(now, **sizes)) for region in plan.detour.regions)

    assert not any(takes_detour(**near) for near in ({}, {"entries": 10**6}, {"width": 128}))
    assert all(takes_detour(**far) for far in ({"entries": 900}, {"width": 4}))


@pytest.mark.parametrize(
    ("dtype", "strategy"), [(torch.float32, Atomics), (torch.half, TouchedRows)]
)
def test_an_input_whose_rows_can_grow_is_never_copied(dtype, strategy):
    problem = ScatterProblem(5000, 10**6, 256, dtype, fixed_rows=False)
    (plan,) = plan_scatters([problem], H100, DEFAULT)
    assert isinstance(plan_in_place(problem, plan, True, H100, DEFAULT), strategy)


@pytest.mark.parametrize(
    ("problem", "settings", "strategy"),
    [
        (ScatterProblem(2 * 10**6, 10**5, 12, torch.float32, "amax"), DEFAULT, Atomics),
        (ScatterProblem(9 * 10**6, 2000, 1, torch.float32), DETERMINISTIC, TouchedRows),
        (ScatterProblem(3, 500, 200, torch.float32), DEFAULT, Atomics),
    ],
    ids=["many empty rows", "the same, repeatable", "one long row"],
)
def test_rows_cost_time_whether_they_are_empty_or_long(problem, settings, strategy):
    assert strategies(problem, settings=settings) == [strategy]


def test_a_sort_must_win_on_the_device_against_atomics_that_nothing_follows():
    few = ScatterProblem(2000, 600, 6000, torch.float64, has_consumer=False)
    assert strategies(few) == [Atomics] != strategies(replace(few, has_consumer=True))


@pytest.mark.parametrize(
    "slow", [{"streams": 2}, {"gathers": True}, {"strided": 1}, {"width": 601}], ids=str
)
def test_slow_loads_are_not_left_to_the_warp_of_a_hub(slow):
    small = ScatterProblem(90, 200, 600, torch.float16, "amax", streams=1)
    assert strategies(small) == [SingleLaunch] and strategies(replace(small, **slow)) == [Atomics]


@pytest.mark.parametrize(("streams", "strategy"), [(1, SingleLaunch), (3, TouchedRows)])
def test_few_entries_for_a_large_table_take_one_launch_unless_a_hub_would_be_slow(
    streams, strategy
):
    problem = ScatterProblem(10**5, 400, 256, torch.float16, streams=streams)
    plan = plan_in_place(problem, *plan_scatters([problem], H100, DEFAULT), True, H100, DEFAULT)
    assert isinstance(plan, strategy)


@pytest.mark.parametrize(
    ("width", "settings", "sorts"),
    [(1, DEFAULT, False), (8, DEFAULT, True), (1, DETERMINISTIC, True)],
)
def test_an_update_with_many_narrow_entries_sorts_only_if_it_must(width, settings, sorts):
    problem = ScatterProblem(5 * 10**6, 700_000, width, torch.float16)
    plan = plan_in_place(problem, *plan_scatters([problem], H100, settings), True, H100, settings)
    assert isinstance(plan, TouchedRows) == sorts


def test_a_transposing_scan_of_few_lanes_is_split_or_left_to_stock():
    def plans(lanes):
        return plan_scan(ScanProblem(1, 1500, lanes, 4, steps_contiguous=True), H100, DEFAULT)

    split = plans(900)[0]
    assert isinstance(plans(50), Refusal) and split.shortest <= 1500 and split.most_lanes >= 900


@pytest.mark.parametrize(
    ("problem", "steps"),
    [
        (ScanProblem(5000, 400, 1, 4, lanes_contiguous=True), 64),
        (ScanProblem(5000, 4000, 1, 4, lanes_contiguous=True), 256),
        (ScanProblem(1, 400_000, 1, 4, fixed_length=False), 8192),
        (ScanProblem(1, 400_000, 1, 4, fixed_length=False, is_costly=True), 2048),
        (ScanProblem(1, 40_000_000, 1, 4, is_costly=True), 4096),
    ],
    ids=["short lanes", "long lanes", "may grow", "small and costly", "large and costly"],
)
def test_short_lanes_and_costly_steps_are_split_into_smaller_tiles(problem, steps):
    assert plan_scan(problem, H100, DEFAULT)[0].tiling.tiles(4)[0]["STEPS"] == steps


@pytest.mark.parametrize(
    ("lanes", "is_fixed", "tile_lanes"), [(200, True, 4), (200, False, 16), (2000, True, 16)]
)
def test_a_walk_shares_few_columns_among_more_programs_unless_they_can_grow(
    lanes, is_fixed, tile_lanes
):
    walk = plan_scan(ScanProblem(1, 1500, lanes, 4, fixed_lanes=is_fixed), H100, DEFAULT)[-1]
    assert walk.template == "column_walk" and walk.tiling.tiles(4)[0]["LANES"] == tile_lanes


@pytest.mark.parametrize("is_crossed", [False, True])
def test_stock_needs_many_more_long_rows_if_it_must_read_across_them(is_crossed):
    problem = ScanProblem(500, 40_000, 1, 4, lanes_contiguous=is_crossed)
    assert stock_copes(problem, H100) != is_crossed


@pytest.mark.parametrize(("length", "is_taken"), [(2, False), (4, True)])
def test_a_row_must_fill_half_a_vector(length, is_taken):
    plans = plan_scan(ScanProblem(10**6, length, 1, 2), H100, DEFAULT)
    assert isinstance(plans, Refusal) != is_taken


def test_contended_rows_of_an_input_are_updated_in_place_if_they_can_grow():
    bins = ScatterProblem(20, 10**6, 16, torch.float32)
    plans = [
        plan_in_place(one, *plan_scatters([one], H100, DEFAULT), True, H100, DEFAULT)
        for one in (bins, replace(bins, fixed_rows=False))
    ]
    assert plans[0] is None and plans[1].direct


@pytest.mark.parametrize(("degree", "columns"), [(16, [64, 128, 32]), (2, [128, 64])])
def test_long_gathered_segments_may_take_one_cache_line_at_a_time(degree, columns):
    graph = ScatterProblem(10**6, degree * 10**6, 128, torch.float32, gathers=True)
    assert [tile["COLUMNS"] for tile in segment_tiles(graph, 4, tune=True)] == columns


def test_only_a_long_sum_is_tuned():
    graphs = (ScatterProblem(10**5, n, 128, torch.float32) for n in (500_000, 5_000_000))
    assert [plan_scatters([graph], H100, DEFAULT)[0].tune for graph in graphs] == [False, True]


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
    splits = (plan_scan(rows, gpu, DEFAULT)[0] for gpu in (H100, T4))
    assert [rows.lanes <= split.most_lanes for split in splits] == [True, False]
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
    problem = ScanProblem(outer, length, inner, itemsize, words, fixed_length=outer % 2 == 0)
    plans = plan_scan(problem, gpu, mode)
    if isinstance(plans, Refusal):
        assert not mode.deterministic
        return
    for tiling in (plan.tiling for plan in plans):
        tiles, reserved = tiling.tiles(loaded), [*tiling.tiles(0), *tiling.tiles(HEAVIEST)]
        assert len(tiles) == 1 or not mode.deterministic
        for tile in tiles:
            assert all(size.bit_count() == 1 for name, size in tile.items() if name != "STAGES")
            lanes, steps = tile["LANES"], tile["STEPS"]
            assert steps % tile.get("DEPTH", tiling.vector) == 0
            assert tile.get("DEPTH") == tiles[0].get("DEPTH")
            assert (tile.get("STAGES", 1) - 1) * lanes * steps * loaded <= gpu.shared_bytes
            if "WINDOW" in tile:
                assert lanes * tile["WINDOW"] >= tile["THREADS"] == tile["num_warps"] * WARP
                # The status is allocated before the consumers are known.
                assert steps >= min(one["STEPS"] for one in reserved)
                assert lanes <= max(one["LANES"] for one in reserved)
