"""Sizes that only a GPU can run: many programs racing, and offsets past 32 bits."""

import gc
from unittest.mock import patch

import pytest
import torch
from support.gpu_code_cases import HEADS, sums_by_head
from support.harness import (
    DEVICE,
    FLOATS,
    INTEGERS,
    assert_matches,
    check,
    exact_copies,
    generated_code,
    picks,
    pinned,
    plugged,
    python,
    rand,
    skewed,
)

from inductor_addplug import ops
from inductor_addplug.inductor.tuning import Tuner

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="too large for the interpreter")


def run_ours(fn, *args, runs):
    with generated_code() as modules:
        result = plugged(fn, options={})(*args)
    assert f"def triton_addplug_{runs}" in "".join(modules)
    return result


@pytest.mark.parametrize(("width", "template"), [(3, "atomic_rows"), (200, "sorted_segments")])
def test_a_graph_with_hubs(width, template):
    def fn(x, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src]).relu()

    x, src, dst = rand(20_011, width), skewed(20_011, 1_100_001), skewed(20_011, 1_100_001)
    got = run_ours(fn, x, src, dst, runs=template)
    assert_matches(got, fn(x.double(), src, dst), slack=10)


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("entries", [300_001, 1_500_001])
def test_sorts_beside_a_busy_stream_and_in_cuda_graphs(entries, stable):
    def fn(x, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src])

    torch.use_deterministic_algorithms(stable)
    options = pinned("Segments")
    runs = plugged(fn, options=options), plugged(fn, options={**options, "triton.cudagraphs": True})
    x, busy, side = picks(5, 20_000, 40).float(), rand(4096, 4096), torch.cuda.Stream()
    with generated_code() as modules:
        for step in range(12):
            src, dst = picks(20_000, entries), skewed(20_000, entries)
            dst = dst.sort().values if step % 3 == 2 else dst
            with torch.cuda.stream(side):
                for _ in range(step):
                    busy.sin_()
            assert all(torch.equal(run(x, src, dst), fn(x, src, dst)) for run in runs)
    assert all("sorted_segments" in module for module in modules) and len(modules) == 2


def test_the_radix_sort_is_stable_over_many_tiles(deterministic):
    index = skewed(70_001, 2_200_003)
    slots = run_ours(lambda i: ops.fetch_add(i.new_zeros(70_001), i, 1), index, runs="radix_lists")
    rows, order = index.sort(stable=True)
    ranks = torch.arange(len(index), device=DEVICE) - torch.searchsorted(rows, rows)
    assert torch.equal(slots[order], ranks)


@pytest.mark.parametrize("shape", [(5_000_017,), (7, 900_001), (600_001, 5)], ids=str)
def test_scans_over_many_programs(shape):
    dim = shape.index(max(shape))

    def fn(n):
        return n.cumsum(dim), *n.flip(dim).cummax(dim), n.flip(dim).cumsum(dim).flip(dim)

    check(fn, picks(2**40, *shape), runs="lookback")


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_kernel_that_triton_would_miscompile(is_deterministic):
    torch.use_deterministic_algorithms(is_deterministic)
    check(sums_by_head, *(picks(3, *tensor.shape).float() for tensor in HEADS), runs=None)


def test_tuning_adds_in_place_only_once():
    def fn(x, y, w):
        return x.add_(y) * 1, (y @ w).relu() + x

    check(fn, rand(2049, 1025), rand(2049, 1025), torch.eye(1025, device=DEVICE), runs="flat_tiles")


TUNED = {
    "small_add": (lambda x, y: x.add_(y), lambda: [rand(1025, 1025), rand(1025, 1025)]),
    "large_add": (lambda x, y: x.add_(y), lambda: [rand(8193, 8193), rand(8193, 1)]),
    "columns": (lambda x: x.cumsum(0), lambda: [rand(2049, 2048)]),
    "flat": (lambda x: x.cumsum(0), lambda: [rand(5_000_017)]),
    "graph": (
        lambda x, src, dst: x.index_add_(0, dst, x[src]),
        lambda: [rand(9001, 256), picks(9001, 550_000), skewed(9001, 550_000)],
    ),
}


@pytest.mark.parametrize("case", TUNED)
def test_tuning_at_most_doubles_the_memory_and_leaves_no_trace(case):
    fn, make = TUNED[case]
    bench, rises = Tuner.bench, []

    def measured_bench(*args, **kwargs):
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        time = bench(*args, **kwargs)
        rises.append((torch.cuda.max_memory_allocated() - held) / (held - idle))
        return time

    gc.collect()
    idle, args = torch.cuda.memory_allocated(), make()
    exact = exact_copies(args)
    with patch.object(Tuner, "bench", measured_bench):
        got = plugged(fn, options={"autotune_local_cache": False})(*args)
    assert rises and max(rises) <= 1.1, rises  # the allocator rounds up
    for ours, want in zip([got, *args], [fn(*exact), *exact], strict=True):
        assert_matches(ours, want, slack=100)


REPEATABLE = """
import hashlib, torch
from support.harness import plugged, rand, skewed
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
def fn(x, src, dst, flat):
    wide = torch.zeros_like(x).index_add(0, dst, x[src])
    return wide, x.new_zeros(50).index_add(0, src % 50, flat[: len(src)]), flat.cumsum(0)
def sample(image, grid):
    return torch.nn.functional.grid_sample(image, grid, align_corners=False)
args = rand(9001, 64), skewed(9001, 400_000), skewed(9001, 400_000), rand(3_000_017)
image, grid = rand(4, 32, 30, 41).requires_grad_(), rand(4, 900, 4, 2).requires_grad_()
for _ in range(3):
    results = plugged(fn, options={})(*args)
    sampled = plugged(sample, options={})(image, grid)
    results += torch.autograd.grad(sampled, (image, grid), sampled.detach())
    print(hashlib.sha256(b"".join(t.cpu().numpy().tobytes() for t in results)).hexdigest())
"""


def test_bits_repeat_across_processes(tmp_path):
    runs = [python("-c", REPEATABLE, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / name)) for name in "ab"]
    digests = [line for run in runs for line in run.stdout.split()]
    assert len(digests) == 6 and len(set(digests)) == 1, [run.stderr for run in runs]


def test_cuda_graphs_replay_with_new_data():
    def fn(x, src, dst, flat):
        return torch.zeros_like(x).index_add(0, dst, x[src]), flat.cumsum(0)

    compiled = plugged(fn, options={"addplug.force": True, "triton.cudagraphs": True})
    for _ in range(4):
        args = rand(901, 128), picks(901, 300_000), skewed(901, 300_000), picks(99, 1_000_000)
        wide, sums = compiled(*args)
        assert_matches(wide, fn(args[0].double(), *args[1:])[0], slack=10)
        assert torch.equal(sums, args[3].cumsum(0))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_many_writers_into_one_tile(dtype):
    rows, writers = 32_768, 32
    target = picks(9, rows, 16).to(dtype) + (10**15 if dtype == torch.int64 else 0)
    index = torch.arange(rows, device=DEVICE).repeat(writers)
    value, updated = (picks(3, writers * rows, 16) + 1).to(dtype), target.clone()
    found = ops.fetch_add(updated, index, value).view(writers, rows, 16)
    # Values are positive and sums exact, so the first column gives each row's serial order.
    turns = found[:, :, :1].long().argsort(0).expand(-1, -1, 16)
    found, value = found.gather(0, turns), value.view(writers, rows, 16).gather(0, turns)
    assert torch.equal(found[0], target)
    assert torch.equal(found + value, torch.cat([found[1:], updated[None]]))


@pytest.mark.xdist_group("past_32_bits")
class TestPast32Bits:
    @pytest.fixture(autouse=True)
    def free_memory(self):
        yield
        torch.cuda.empty_cache()

    def test_add(self):
        x, row = picks(50, 65_537, 32_771, dtype=torch.int8), picks(50, 65_537, 1, dtype=torch.int8)
        assert torch.equal(run_ours(torch.add, x, row, runs="flat_tiles"), x + row)

    def test_add_of_two_layouts(self):
        x, y = picks(50, 46_400, 46_400, dtype=torch.int8), picks(50, 46_400, dtype=torch.int8)
        got = run_ours(lambda x, y: x + x.t() + y, x, y, runs="row_tiles")
        assert torch.equal(got, x + x.t() + y)

    @pytest.mark.parametrize(("width", "template"), [(1024, "sorted_segments"), (1, "atomic_rows")])
    def test_scatter_behind_an_int32_index(self, width, template):
        entries = 2**31 // width + 4099
        index, rows = (
            picks(1001, entries, dtype=torch.int32),
            picks(3, entries, width, dtype=torch.int8),
        )
        base = picks(9, 1001, width, dtype=torch.int8)
        got = run_ours(lambda b, i, r: b.index_add(0, i, r), base, index, rows, runs=template)
        want = base.int()
        for part, values in zip(index.chunk(8), rows.chunk(8), strict=True):
            want.index_add_(0, part, values.int())
        assert torch.equal(got, want.to(torch.int8))

    @pytest.mark.parametrize(
        ("count", "template"), [(30, "single_launch"), (600, "sorted_segments")]
    )
    def test_scatter_into_far_rows(self, count, template):
        table = torch.zeros(2**21 + 9, 1024, dtype=torch.bfloat16, device=DEVICE)
        index = torch.arange(-count, 0, device=DEVICE) + len(table)
        rows = rand(count, 1024).bfloat16()
        run_ours(lambda t, i, r: t.index_add_(0, i, r), table, index, rows, runs=template)
        assert torch.equal(table[-count:], rows) and not table[:-count].any()

    def test_gather_from_far_rows(self):
        table = picks(3, 2**21 + 9, 1024, dtype=torch.int8)
        src, dst = len(table) - 1 - picks(20, 100, dtype=torch.int32), picks(7, 100)

        def fn(table, src, dst):
            return table.new_zeros(7, 1024).index_add(0, dst, table.index_select(0, src))

        assert torch.equal(run_ours(fn, table, src, dst, runs="single_launch"), fn(table, src, dst))

    def test_scan_along_rows(self):
        x = picks(5, 44_000, 49_200, dtype=torch.int8)
        got = run_ours(lambda x: x.cumsum(1, dtype=torch.int8), x, runs="row_walk")
        assert torch.equal(got[:, 0], x[:, 0]) and torch.equal(got[:, 1:] - got[:, :-1], x[:, 1:])

    @pytest.mark.parametrize(
        ("shape", "template"), [((2**31 + 77,), "lookback"), ((44_000, 49_200), "column_walk")]
    )
    def test_scan(self, shape, template):
        x = picks(5, *shape, dtype=torch.int8)
        got = run_ours(lambda x: x.cumsum(0, dtype=torch.int8), x, runs=template)
        assert torch.equal(got[0], x[0]) and torch.equal(got[1:] - got[:-1], x[1:])
