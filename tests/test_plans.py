"""Plans are pure, so they are checked for many sizes and cards with no device."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_addplug.hardware.targets import WARP, Gpu
from inductor_addplug.report import Refusal
from inductor_addplug.scan.plan import CHUNK_UNIT, plan_scan
from inductor_addplug.scan.problem import ScanProblem
from inductor_addplug.scatter.plan import plan_in_place, plan_scatters
from inductor_addplug.scatter.problem import ScatterProblem
from inductor_addplug.scatter.tiling import atomic_tiles
from inductor_addplug.settings import Settings

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
sizes = st.integers(0, 24).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))
targets = st.builds(
    Gpu, st.sampled_from([24, 108, 132]), st.sampled_from([101_376, 232_448]), st.booleans()
)
H100, DEFAULT = Gpu(132, 232_448), Settings()


def strategies(*problems, target=H100):
    return [plan.strategy for plan in plan_scatters(problems, target, DEFAULT)]


def test_wide_rows_are_sorted_and_narrow_ones_are_not():
    assert strategies(ScatterProblem(10**5, 10**6, 256, torch.float32)) == ["segments"]
    assert strategies(ScatterProblem(10**5, 10**6, 4, torch.float32)) == ["atomics"]


def test_a_count_uses_an_ordering_only_if_there_is_one():
    count = ScatterProblem(10**5, 10**6, 1, torch.float32, counts=True)
    assert strategies(count) == ["atomics"]
    assert strategies(count, ScatterProblem(10**5, 10**6, 256, torch.float32)) == [
        "count",
        "segments",
    ]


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
    assert plan.strategy == "atomics" and plan.replicas > 1


def test_a_large_table_is_not_copied_to_tune_its_atomics():
    def tiles(rows):
        return atomic_tiles(ScatterProblem(rows, 10**6, 4, torch.float32), 4, True, tune=True)

    assert (len(tiles(10**5)), len(tiles(10**8))) == (2, 1)


def test_private_replicas_grow_with_the_entries():
    histogram = ScatterProblem(100, 3 * 10**7, 1, torch.float32)
    (plan,) = plan_scatters([histogram], Gpu(132, 232_448, True), DEFAULT)
    assert plan.strategy == "private" and histogram.entries <= 1024 * plan.replicas


@seeded
@given(
    sizes, sizes, sizes, st.sampled_from([torch.float32, torch.bfloat16]), targets, st.booleans()
)
def test_scatter_plans_keep_the_guarantees(rows, entries, width, dtype, target, fixed):
    problem = ScatterProblem(rows, entries, width, dtype, fixed_output=fixed)
    (plan,) = plan_scatters([problem], target, DEFAULT)
    for chosen in filter(None, [plan, plan_in_place(problem, plan, True, target, DEFAULT)]):
        assert not (chosen.direct and dtype == torch.bfloat16)
        assert (chosen.replicas - 1) * rows * width <= 2**23
        if target.deterministic:
            assert chosen.strategy in ("private", "matching") or (chosen.stable and not chosen.tune)


@seeded
@given(
    sizes,
    sizes,
    sizes,
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 9),
    st.integers(0, 64),
    targets,
)
def test_scan_tiles_are_legal(outer, length, inner, itemsize, words, loaded, target):
    plan = plan_scan(ScanProblem(outer, length, inner, itemsize, words), target, DEFAULT)
    if isinstance(plan, Refusal):
        assert not target.deterministic
        return
    tiles = plan.tiles(loaded)
    assert len(tiles) == 1 or not target.deterministic
    for tile in tiles:
        assert all(size.bit_count() == 1 for name, size in tile.items() if name != "STAGES")
        steps = tile.get("STEPS") or tile["STRIPS"] * plan.depth
        assert steps % plan.depth == 0
        assert (tile.get("STAGES", 1) - 1) * tile["LANES"] * steps * loaded <= target.shared_bytes
        assert plan.chunks == 1 or CHUNK_UNIT % steps == 0
        # Threads that shared a seat could disagree on when to stop waiting.
        assert tile.get("WINDOW", 2**20) >= tile["num_warps"] * WARP
