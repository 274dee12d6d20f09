"""The ways in which people compile and run a model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import (
    DEVICE,
    FORCE,
    Run,
    assert_matches,
    check,
    compare,
    generated_code,
    picks,
    plugged,
    rand,
)
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import inductor_addplug

on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")
STOCK = {"cpu_backend": "triton"}  # needs no C++ compiler


def model(x, index, bias):
    summed = torch.zeros_like(x).index_add(0, index, x * 2).relu()
    return summed.cumsum(0), x[:, :7] + bias


def inputs(rows=12):
    return rand(rows, 128), picks(rows, rows), rand(rows, 1)


def assert_is_the_model(got, x, index, bias):
    for result, exact in zip(got, model(x.double(), index, bias.double()), strict=True):
        assert_matches(result, exact, slack=10)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_follows_new_indices(monkeypatch, mode):
    monkeypatch.setenv("ADDPLUG_FORCE", "1")
    compiled, counters = plugged(model, options=None, mode=mode), torch._dynamo.utils.counters
    skips = counters["inductor"]["cudagraph_skips"]
    with generated_code() as modules:
        for _ in range(4):  # on a GPU: a warm-up, a recording and two replays
            args = inputs()
            assert_is_the_model(compiled(*args), *args)
    assert {"sorted_segments", "column_walk"} <= set(Run([], "".join(modules)).templates)
    assert DEVICE == "cpu" or counters["inductor"]["cudagraph_skips"] == skips


def test_autocast_keeps_eagers_dtypes():
    def fn(x, weight, index):
        hidden = x @ weight
        return torch.zeros_like(hidden).index_add(0, index, hidden), hidden.cumsum(0)

    # Small integers, which no precision rounds.
    x, weight, index = picks(2, 9, 4).float(), picks(2, 4, 8).float(), picks(9, 9)
    results = []
    with generated_code() as modules:
        for run in (plugged(fn), fn):
            leaf = weight.clone().requires_grad_()
            with torch.autocast(DEVICE, torch.bfloat16):
                summed, scanned = run(x, leaf, index)
            (summed.sum() + scanned[:3].sum()).backward()
            results.append((summed, scanned, leaf.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[0][0].dtype == torch.bfloat16
    assert {"atomic_rows", "column_walk"} <= set(Run([], modules[0]).templates)


def test_checkpointing_runs_our_kernels_again_in_backward():
    def block(x, index):
        return torch.zeros_like(x).index_add(0, index, x).sin().cumsum(0).sin()

    def fn(x, index):
        return checkpoint(block, x, index, use_reentrant=False)

    run = check(fn, rand(9, 4).double(), picks(9, 9), runs="atomic_rows", grad=True, slack=100)
    assert (run.templates.count("atomic_rows"), run.templates.count("column_walk")) == (2, 3)


def test_a_changing_alpha_is_followed_inside_a_checkpoint():
    def fn(w, g, s):
        return checkpoint(lambda w, g: torch.add(w, g, alpha=s) + s, w, g, use_reentrant=False)

    compiled, w, g = plugged(fn), rand(4), rand(4)
    for s in (0.5, 0.75, 1.25, 1.5):
        assert_matches(compiled(w, g, s), fn(w.double(), g.double(), s))


def test_torch_func_transforms():
    def loss(x, index):
        return x[index].cumprod(0).sum()

    fn = torch.func.vmap(torch.func.grad(loss))
    check(fn, rand(2, 3, 4), picks(3, 2, 2), runs="atomic_rows", slack=10)


def test_a_branch_that_depends_on_data():
    def fn(x, index):
        branches = lambda x: x.index_add(0, index, x), lambda x: x.cumsum(0)
        return torch.cond(x[0, 0] > 0, *branches, [x])

    compiled, x = plugged(fn), rand(5, 8)
    runs = [compare(compiled, fn, (signed, picks(5, 5))) for signed in (x, -x)]
    assert {"atomic_rows", "column_walk"} <= set(runs[0].templates)


def test_inference_mode_with_an_update_in_place():
    def fn(table, index, rows):
        return table.index_add_(0, index, rows).cumsum(0)

    with torch.inference_mode():
        check(fn, rand(30, 4), picks(30, 5), rand(5, 4), runs="atomic_rows")


def test_graph_breaks_and_nested_compilations():
    inner = torch.compile(lambda x: x.cumsum(1), options=STOCK)
    apart = torch.compiler.disable(lambda x: inner(x))

    def fn(x):
        first = x.cumsum(0)
        torch._dynamo.graph_break()
        return apart(first).cummax(0).values

    x = rand(9, 8)
    with generated_code() as modules:
        got = torch.compile(fn, backend="addplug", options=FORCE)(x)
    assert ["def triton_addplug" in module for module in modules] == [True, False, True]
    assert_matches(got, x.double().cumsum(0).cumsum(1).cummax(0).values)


def test_stock_and_plugin_compile_in_threads():
    """Each forward and late backward gets its own backend, and nothing stays patched."""
    functions = [
        lambda x: x.cumsum(0) * 2,
        lambda x: x.cumsum(0) * 3,
        lambda x: x.cumsum(0) * 4,
        lambda x: x.cumsum(0) * 5,
    ]
    plugged(lambda x: x + 1)(rand(2))  # repairs the interpreter, which stock needs too
    start, before = threading.Barrier(len(functions)), config.get_config_copy()

    def train(number):
        fn, x = functions[number], rand(21 + number, 8).requires_grad_()
        compiled = plugged(fn) if number % 2 else torch.compile(fn, options=STOCK)
        start.wait()
        result = compiled(x)
        result.sum().backward()
        assert_matches(result.detach(), fn(x.detach().double()))
        assert x.grad[:, 0].tolist() == [(number + 2) * n for n in range(len(x), 0, -1)]

    with generated_code() as modules, ThreadPoolExecutor(len(functions)) as pool:
        list(pool.map(train, range(len(functions))))
    for number in range(len(functions)):
        own = [module for module in modules if f"({21 + number}, 8)" in module]
        assert ["def triton_addplug" in module for module in own] == [bool(number % 2)] * 2
    assert config.get_config_copy() == before


@on_gpu
def test_another_stream_waits_for_its_own_work():
    compiled, stream = plugged(model), torch.cuda.Stream()
    with generated_code() as modules:
        for _ in range(2):  # the first call tunes
            x, index, bias = inputs(9001)
            late = torch.zeros_like(x)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000_000)
                got = compiled(late.copy_(x), index, bias)
            stream.synchronize()
            assert_is_the_model(got, x, index, bias)
    assert "sorted_segments" in Run([], "".join(modules)).templates


@on_gpu
def test_cuda_graphs_in_training():
    def fn(x, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src]).cumsum(0)

    compiled = plugged(fn, options={**FORCE, "triton.cudagraphs": True})
    with generated_code() as modules:
        for _ in range(4):
            x, edges = picks(3, 301, 128).float(), picks(301, 2, 9001)
            results = []
            for run in (compiled, fn):
                result = run(x.requires_grad_(), *edges)
                results.append((result, *torch.autograd.grad(result.sum(), x)))
            torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all("sorted_segments" in Run([], module).templates for module in modules)
    assert len(modules) == 2


@on_gpu
def test_aot_inductor(tmp_path):
    class Model(torch.nn.Module):
        forward = staticmethod(model)

    rows = torch.export.Dim("rows", min=2)
    program = torch.export.export(Model(), inputs(20), dynamic_shapes=[{0: rows}] * 3)
    path, configs = tmp_path / "model.pt2", inductor_addplug.inductor_configs(FORCE)
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=configs
    )
    assert b"addplug_sorted_segments" in path.read_bytes()
    args = inputs(333)
    assert_is_the_model(torch._inductor.aoti_load_package(str(path))(*args), *args)


@on_gpu
def test_aot_inductor_with_indices_that_zeros_would_put_out_of_range():
    class Model(torch.nn.Module):
        def forward(self, x, edges):
            return [x.new_zeros(300, 128).index_add(0, edges[end] - 1, x) for end in (0, 1)]

    args = picks(3, 900, 128).float(), picks(300, 2, 900) + 1
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(Model(), args),
        inductor_configs=inductor_addplug.inductor_configs(FORCE),
    )
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(*args), Model()(*args))
