"""The Ascend path, on whatever device is here. The checks with Huawei's tools are in `ascend/`."""

import contextlib
import dataclasses
import itertools
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.bounds import checked_accesses
from support.differential import verify
from support.harness import (
    DEVICE,
    FORCE,
    compare,
    compilations,
    picks,
    plugged,
    python,
    rand,
    skewed,
)
from support.programs import sample
from torch._higher_order_ops.associative_scan import associative_scan

import inductor_addplug
from inductor_addplug import npu_backend, ops, report
from inductor_addplug.hardware.targets import ASCENDS, target_of
from inductor_addplug.npu import runtime
from inductor_addplug.selfcheck import running
from inductor_addplug.selfcheck.cases import CASES
from inductor_addplug.settings import Settings

ASCEND = {**FORCE, "addplug.target": "ascend-a2"}
TAKEN = ("float32", "float16", "bfloat16", "int64")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    started, start = [], runtime.start

    def noted(launch, tensors):
        started.append(launch.name.removeprefix("addplug_"))
        start(launch, tensors)

    monkeypatch.setattr(runtime, "start", noted)
    with checked_accesses():
        yield started


@pytest.fixture
def check(launches):
    def check(fn, *args, runs, alone=True, grad=False, slack=1, **kwargs):
        """Asserts eager's results from exactly these launches and, if `alone`, none of stock's."""
        launches.clear()
        run = compare(plugged(fn, options=ASCEND, **kwargs), fn, args, grad=grad, slack=slack)
        assert launches == runs.split()
        assert not run.templates and not (alone and run.kernels), run.kernels
        return run

    return check


def sites(fn, *args, options=ASCEND):
    return inductor_addplug.explain(fn, options=options)(*args).sites


@pytest.mark.parametrize("name", CASES)
def test_a_case_of_the_self_check(monkeypatch, launches, name):
    monkeypatch.setenv("ADDPLUG_TARGET", "ascend-a2")
    case = CASES[name]
    running.check(case, case.dtypes[len(name) % len(case.dtypes)], torch.device(DEVICE))
    assert launches


def test_the_self_check_prints_versions_and_a_verdict():
    done = python("-m", "inductor_addplug", "check", "--only", "bad", ADDPLUG_TARGET="ascend-a5")
    assert done.returncode == 0, done.stderr
    assert all(
        text in done.stdout for text in (torch.__version__[:4], "ascend-a5", "[  1/1]", "PASSED")
    )


def test_the_self_check_catches_a_wrong_kernel(monkeypatch, capsys):
    def last_program_lost(launch, tensors, start=runtime.start):
        tensors[-1].zero_()
        start(
            dataclasses.replace(launch, numbers=[launch.numbers[0] - 1, *launch.numbers[1:]]),
            tensors,
        )

    monkeypatch.setenv("ADDPLUG_TARGET", "ascend-a2")
    monkeypatch.setattr(runtime, "start", last_program_lost)
    assert not running.run(torch.device(DEVICE), "add, int16")
    assert "wrong values" in (out := capsys.readouterr().out) and "FAILED: add, int16" in out


def test_an_add_takes_a_gather_casts_and_activations(check):
    def fn(table, ids, bias, scale):
        h = F.embedding(ids, table).float() * scale + bias
        return F.gelu(h, approximate="tanh").half(), h > 0

    args = rand(9, 40, dtype=torch.float16), picks(9, 3, 5), rand(40), rand(3, 5, 1)
    check(fn, *args, runs="add_tiles")


@pytest.mark.parametrize("fn", [torch.tanh, torch.expm1, torch.log1p, F.silu, torch.relu])
def test_functions_keep_tiny_and_special_values(launches, fn):
    x = torch.tensor([1e-30, -1e-6, 0.01, 0.34, -0.36, 5, 20, torch.inf, torch.nan], device=DEVICE)
    got = plugged(lambda x, y: fn(x + y), options=ASCEND)(x, torch.zeros_like(x))
    torch.testing.assert_close(got.double(), fn(x.double()), rtol=5e-6, atol=0, equal_nan=True)
    assert launches == ["add_tiles"]


def test_narrow_integers_wrap_at_each_step(check):
    def fn(a, b):
        return (a + b > 3) & (a * 77 - b != 0), torch.add(-a, b, alpha=3).long()

    check(lambda a, b: fn(a, b)[0], *rand(2, 300, dtype=torch.int8), runs="add_tiles")
    check(lambda a, b: fn(a, b)[1], *rand(2, 300, dtype=torch.uint8), runs="add_tiles")


def test_views_of_a_fused_result_still_share_its_memory(check):
    def fn(x, y):
        h = x + y
        turned = h.t()
        return turned, turned.sin(), h

    turned, _, h = check(fn, rand(40, 33), rand(33), runs="add_tiles").outputs
    assert turned.data_ptr() == h.data_ptr()


def test_a_consumer_that_needs_another_reader_runs_apart(check):
    def fn(x):
        h = x.cumsum(0)
        return h / h.amax(0), h * 2

    check(fn, rand(9, 16).abs(), runs="scan_steps", alone=False)


def propagate(x, edges, weight):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * weight[:, None]).relu()


def test_a_training_step_with_changing_sizes(launches):
    compiled, before = plugged(propagate, options=ASCEND, dynamic=True), compilations()
    for nodes, edges, width in [(7, 20, 12), (5, 9, 40)]:
        args = rand(nodes, width), picks(nodes, 2, edges), rand(edges)
        compare(compiled, propagate, args, grad=True)
    assert compilations() == before + 1 and launches.count("atomic_rows") == 4


def test_sizes_that_depend_on_data(check):
    def fn(x, index):
        kept = x[x[:, 0] > 0]
        return (kept + 1).cumsum(0).sum(0), x.index_add(0, index[x[:, 0] > 0], kept)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(fn, rand(20, 8), picks(20, 20), runs="scan_steps atomic_rows add_tiles", alone=False)


def test_a_hub_is_summed_ahead_and_its_bits_repeat(check, deterministic):
    def fn(x, index):
        return x.new_zeros(3, 9).index_add(0, index, x) * 2

    args = rand(700, 9), torch.where(rand(700) > -1.3, 1, picks(3, 700))
    first, second = (
        check(fn, *args, runs="partial_sums sorted_segments", slack=4) for _ in range(2)
    )
    assert torch.equal(first.outputs[0], second.outputs[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64], ids=str)
def test_batches_and_several_indices(check, dtype):
    def fn(x, i, j, full, rows):
        return x.index_put((i, j), rows[0, 0], True), x.scatter_add(1, full.expand(2, 6, 8), rows)

    args = rand(2, 5, 8, dtype=dtype), picks(2, 3, 1) - 2, picks(5, 4), picks(5, 2, 6, 1)
    runs = "sorted_segments " if dtype == torch.int64 else "atomic_rows add_tiles "
    check(fn, *args, rand(2, 6, 8, dtype=dtype), runs=runs * 2)


def test_an_input_is_updated_in_place_from_its_old_values(check):
    run = check(
        lambda x, i: x.index_add_(0, i, x[i.flip(0)]).sum() * 0,
        rand(9, 8),
        picks(6, 6),
        runs="atomic_rows",
        alone=False,
    )
    assert "ascend_update" in run.code and "copy" not in "".join(run.kernels)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_gradient_of_an_embedding(check, launches, monkeypatch, is_scaled):
    # As torch_npu does.
    table = torch._inductor.decomposition.select_decomp_table()
    monkeypatch.delitem(table, torch.ops.aten.embedding_dense_backward.default)
    check(
        lambda weight, ids: F.embedding(ids, weight, 2, scale_grad_by_freq=is_scaled),
        *(rand(6, 16, dtype=torch.bfloat16), skewed(6, 24).view(4, 6)),
        runs="atomic_rows " * is_scaled + "atomic_rows add_tiles",
        alone=False,
        grad=True,
    )


@pytest.mark.parametrize(("bad", "is_ordered"), [(3, False), (-1, False), (2**32, True)])
def test_a_bad_index_is_skipped_and_raises(bad, is_ordered):
    torch.use_deterministic_algorithms(is_ordered)
    room, index = torch.zeros(5, 8, device=DEVICE), torch.tensor([1, bad], device=DEVICE)
    compiled = plugged(lambda x, i, rows: x.index_add_(0, i, rows), options=ASCEND)
    with pytest.raises(IndexError, match=r"index_add: index out of bounds .* size 3"):
        compiled(room[1:4], index, rand(2, 8))
    assert not room[[0, 1, 3, 4]].any()
    compiled(room[1:4], index.clamp(0, 2), rand(2, 8))  # the device is still usable


@pytest.mark.parametrize("rows", [4, 0])
def test_a_bad_index_of_a_fused_gather_raises(rows):
    compiled = plugged(lambda x, i: x[i].cumsum(0), options=ASCEND)
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|size 0"):
        compiled(rand(rows, 8), torch.tensor([0, -5], device=DEVICE))


def test_a_nan_reaches_only_later_steps(check):
    x = rand(3, 4200)
    x[0, 77], x[1, 4000] = torch.nan, torch.inf
    check(lambda x: x.flip(1).cumsum(1).flip(1), x, runs="sum_tiles " * 4, slack=10)


@pytest.mark.parametrize("shape", [(300,), (2, 300)], ids=str)
def test_ties_go_to_the_later_step_of_a_backward_scan_in_chunks(check, shape):
    def fn(x):
        return [result.flip(-1) for result in x.flip(-1).cummax(-1)]

    check(fn, picks(40, *shape).float(), runs="scan_steps " * 4)


def test_flips_are_fused_only_where_tiles_survive_them(check):
    def weighted(x):
        steps = torch.arange(40, dtype=torch.int32, device=x.device)
        return (x.flip(1) * steps).cumsum(1).flip(1)

    check(weighted, rand(9, 40), runs="sum_tiles")
    check(lambda x: x.flip(0).cumsum(0), rand(9, 40), runs="scan_steps")
    check(lambda x: x.flip(1).cumsum(1), rand(9, 40), runs="sum_tiles", alone=False)


def test_a_flip_after_interleaved_results_fills_every_position(launches):
    """Only the code for a GPU fuses the `stack` with the flip."""

    def fn(x):
        return associative_scan(lambda a, b: a + b, x, 1, reverse=True, combine_mode="generic")

    x = rand(3, 13)
    torch.testing.assert_close(plugged(fn, options=ASCEND)(x), x.flip(1).cumsum(1).flip(1))
    assert set(launches) == {"add_tiles"}


def test_a_block_that_is_one_value_expanded(check):
    check(
        ops.row_expand_add,
        picks(99, 5, 45).int(),
        picks(99, 5, 1).int().expand(5, 8),
        runs="add_tiles",
    )


def test_a_scan_by_a_function_keeps_its_order_across_chunks(check):
    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    gate = torch.rand(150, 5, device=DEVICE)
    check(
        lambda *xs: ops.scan(xs, 0, compose, reverse=True)[1].contiguous(),
        gate,
        rand(150, 5),
        runs="scan_steps " * 4,
        alone=False,
    )


def test_a_function_that_we_cannot_write_runs_as_passes(check):
    def fn(x):
        return ops.scan(x, 0, torch.hypot) * 2

    check(fn, rand(11, 8).abs(), runs="", alone=False)
    assert "hypot" in sites(fn, rand(11, 8))[0].reason


@pytest.mark.parametrize("combine", ["prod", "logsumexp", "max"])
def test_the_gradient_of_a_segmented_scan(check, combine):
    def fn(x, starts):
        return ops.scan(x, 0, combine, reverse=combine == "prod", starts=starts)

    check(fn, rand(13, 8), rand(13) > 1, runs="scan_steps " * 2, alone=False, grad=True, slack=10)


def test_fetch_add_hands_out_slots_in_order(launches):
    counters, index = torch.zeros(3, dtype=torch.int32, device=DEVICE), picks(3, 30)
    slots = plugged(ops.fetch_add, options=ASCEND)(counters, index, 1)
    assert slots.tolist() == [int((index[:n] == row).sum()) for n, row in enumerate(index)]
    assert counters.tolist() == index.bincount().tolist() and "atomic_rows" in launches


def test_fetch_add_on_a_table_that_is_then_dropped(check):
    args = rand(3, 8), picks(3, 9), rand(9, 8)
    check(lambda table, *rest: ops.fetch_add(table.clone(), *rest), *args, runs="serial_fetch_add")


DECLINED = {
    "Ascend has no torch.float64": lambda x, i: x.double().cumsum(0),
    "fused into a reduction": lambda x, i: (x + x[0]).exp().sum(1),
    "matrix product": lambda x, i: x @ x + x,
    "only plain sums": lambda x, i: x.scatter_reduce(0, i[:, None].expand(8, 8), x, "amax"),
    "narrower than the 32 bytes": lambda x, i: x[0].scatter_add(0, i, x[1]),
    "too small": lambda x, i: x + x[0],
    "the scan family is disabled": lambda x, i: x.cumprod(0),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_declined_site_is_reported_once_with_its_reason(launches, reason):
    options = {"addplug.target": "ascend-a3", "addplug.disable": "scan" * ("disabled" in reason)}
    (site,) = sites(DECLINED[reason], rand(8, 8), picks(8, 8), options=options)
    assert site.template is None and reason in site.reason and not launches


def test_a_large_add_is_taken_unless_that_would_split_a_kernel(monkeypatch):
    monkeypatch.setattr("inductor_addplug.npu.adds._FEWEST_ELEMENTS", 64)
    options = {"addplug.target": "ascend-a2"}
    (taken,) = sites(lambda x: (x + x[0]).tanh(), rand(8, 8), options=options)
    (declined,) = sites(lambda x: (x + x[0]).atan(), rand(8, 8), options=options)
    assert (taken.template, taken.fused) == ("add_tiles", ("tanh",))
    assert declined.template is None and "leave out" in declined.reason
    small, large = sites(lambda x: x + (x[0] + 1), rand(8, 8), options=options)
    assert (small.template, large.template, large.fused) == (None, "add_tiles", ())


def test_a_cached_graph_needs_nothing_from_its_compilation(launches):
    def fn(x):
        return (x + 0.75).cumsum(1)

    x, counts = rand(3, 9), torch._dynamo.utils.counters["inductor"]
    plugged(fn, options=ASCEND)(x)
    hits = counts["fxgraph_cache_hit"]
    for forget in (torch.compiler.reset, runtime._plan.cache_clear, runtime._spec.cache_clear):
        forget()
    torch.testing.assert_close(plugged(fn, options=ASCEND)(x), fn(x))
    assert counts["fxgraph_cache_hit"] == hits + 1 and launches == ["sum_tiles"] * 2


@pytest.mark.slow
def test_random_programs(launches):
    """`ADDPLUG_TARGET=ascend-a2 python tests/hunt.py` runs as many as one likes."""
    programs = (program for program in map(sample, range(99)) if program.dtype in TAKEN)
    small = (
        p for p in programs if all(torch.as_tensor(arg).numel() < 500 for arg in p.arguments(0))
    )
    for program in itertools.islice(small, 5):
        print(program.source, program, sep="\n")
        verify(program, **ASCEND)
    assert launches


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ("Ascend910B3", "ascend-a2"),
        ("Ascend910_9382", "ascend-a3"),
        ("Ascend950PR_9579", "ascend-a5"),
        ("Ascend910B", None),
        ("Ascend310P3", None),
    ],
)
def test_a_chip_is_known_by_its_name(monkeypatch, model, target):
    card = SimpleNamespace(name=model, vector_core_num=48)
    monkeypatch.setattr(torch, "npu", SimpleNamespace(get_device_properties=lambda _: card), False)
    found = target_of(SimpleNamespace(type="npu"), Settings())
    refusal = report.Refusal(f"{model} is not an Ascend A2, A3 or A5")
    assert found == (dataclasses.replace(ASCENDS[target], cores=48) if target else refusal)


def test_an_unknown_target_lists_the_valid_ones():
    with pytest.raises(ValueError, match="ascend-a2, ascend-a3, ascend-a5"):
        inductor_addplug.inductor_configs({"addplug.target": "ascend"})


def test_an_error_says_what_to_install(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    assert "install Huawei's CANN" in npu_backend.unsupported_reason()
    monkeypatch.setenv("ASCEND_HOME_PATH", "somewhere")
    assert "`npu` extra" in npu_backend.unsupported_reason()
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    assert "triton-ascend" in npu_backend.unsupported_reason()


def test_kernels_launch_on_the_card_of_their_tensors():
    entered, cards = [], []

    @contextlib.contextmanager
    def device_index(index):
        entered.append(index)
        yield
        entered.pop()

    x = rand(9, 8)
    with (
        patch.object(torch.accelerator, "device_index", device_index),
        patch.object(runtime, "start", lambda *_: cards.append(list(entered))),
    ):
        plugged(lambda x: x.cumsum(0), options={"addplug.target": "ascend-a2"})(x)
    assert cards == [[x.device.index]]
