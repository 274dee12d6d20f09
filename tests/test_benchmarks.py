import contextlib
import fcntl
import importlib
import json
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from support.harness import DEVICE, compilations, python
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
CUMSUM, GRAPH = "cumsum, rows", "graph, width 16"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def main(module, monkeypatch):
    """The command, in this process and with the environment put back afterwards."""

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["run.py", *map(str, args)])
        return module("run").main()

    before = dict(os.environ)
    yield call
    os.environ.clear()
    os.environ.update(before)


def words(chart):
    return {text.text for text in ElementTree.parse(chart).iterfind(".//{*}text")}


@pytest.mark.slow
def test_a_tiny_run_writes_figures_tables_and_charts(main, tmp_path, capsys):
    only = ["--only", f"^({CUMSUM}|{GRAPH}|add, dense, bf16)$", "--jobs", "1"]
    modes = ["--modes", "copy", "stock", "addplug", "unfused", "cusparse"]
    parts = ["--parts", "operators", "fusion", "cusparse"]
    status = main("--tiny", *only, *modes, *parts, "--out", tmp_path)
    table, progress = capsys.readouterr()
    assert status == 0 and "[11/11, " in progress, progress

    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    for row in rows.values():
        assert min(row["copy"], row["stock"], row["addplug"]) > 0
        assert row["stock launches"] > 0 and not row["stock our kernels"]
    scan, graph = rows[CUMSUM], rows[GRAPH]
    assert graph["addplug our kernels"] and scan["unfused our kernels"]
    assert scan["addplug our kernels"] and scan["addplug launches"] < scan["unfused launches"]
    assert 0 < max(scan["addplug error"], graph["addplug error"], graph["cusparse error"]) < 1e-6

    assert table == (tmp_path / "results.md").read_text()
    assert f"| {CUMSUM} | {scan['copy']:,.0f} | {scan['stock']:,.0f} |" in table
    assert {CUMSUM, "unfused", "addplug"} <= words(tmp_path / "fusion.svg")
    assert "add, dense, bf16" in words(tmp_path / "headline.svg")


@pytest.mark.slow
def test_a_library_model_is_timed_by_the_wall_clock_last(main, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # The products' error would hide ours.
    name = "PyG GCN, whole graph, training"
    status = main(
        "--tiny", "--parts", "libraries", "--only", name, "--jobs", "1", "--out", tmp_path
    )
    table, progress = capsys.readouterr()
    assert status == 0 and f"{name}: wall " in progress.splitlines()[-1], progress

    row = json.loads((tmp_path / "results.json").read_text())["rows"][name]
    assert row["addplug our kernels"] and 0 < row["addplug gradient error"] < 1e-5
    assert f"| {name} | {row['wall']['stock']:,.0f} | {row['wall']['addplug']:,.0f} |" in table
    assert "PyG GCN, whole graph" in words(tmp_path / "wall.svg")


@pytest.mark.parametrize(("stock", "status"), [({"stock": 1.0}, 1), ({"stock failed": "no"}, 0)])
def test_the_wall_clock_stands_beside_device_time(main, module, monkeypatch, capsys, stock, status):
    def measured(cells, *_):
        assert not any(name.startswith("PyG") for name, _ in cells)  # They are optional.
        yield ("GCN, training", "stock"), {"stock": 2700.0}
        yield ("GCN, training", "addplug"), {"addplug": 1000.0}
        yield ("GCN, training", "wall"), {"wall": {"stock": 3000.0, "addplug": 2000.0}}
        yield ("GAT, training", "stock"), stock
        yield ("GAT, training", "wall"), {"wall failed": "no"}

    monkeypatch.setattr(module("run"), "measured", measured)
    assert main("--tiny") == status
    table = capsys.readouterr().out
    assert "| GCN, training | 3,000 | 2,000 | 1.50 | 0.90 | 0.50 |" in table
    assert "| GCN, training | 2,700 | 1,000 | 2.70 |" in table
    assert "| GAT, training | failed | failed |" in table


def test_a_missing_library_is_named(main, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="transformers: install the `libraries` extra"):
        main("--tiny", "--parts", "libraries")


def test_a_killed_run_keeps_its_figures_and_resumes(main, module, monkeypatch, tmp_path, capsys):
    def first(cells, *_):
        yield cells[0], {"stock": 300.0}
        yield cells[1], {"addplug failed": "TypeError: a | <b>\n*c*"}
        raise KeyboardInterrupt

    def rest(cells, *_):
        assert len(cells) == 9 and ("cumsum, columns, size x 0.01", "stock") not in cells
        return ((cell, {cell[1]: 100.0}) for cell in cells)

    file = tmp_path / "figures.json"
    args = "--tiny", "--parts", "size", "--only", "cumsum", "--modes", "stock", "addplug"
    monkeypatch.setattr(module("run"), "measured", first)
    with pytest.raises(KeyboardInterrupt):
        main(*args, "--json", file)
    assert main("--load", file) == 1
    table = capsys.readouterr().out
    assert "| 0.01 | 300 | failed |" in table and r"TypeError: a \| \<b\> \*c\*" in table

    monkeypatch.setattr(module("run"), "measured", rest)
    assert main(*args, "--json", file, "--resume") == 0
    assert "| 0.01 | 300 | 100 | 3.00 |" in capsys.readouterr().out
    for folder in "ab":
        main("--load", file, "--out", tmp_path / folder)
    assert (tmp_path / "a/size.svg").read_bytes() == (tmp_path / "b/size.svg").read_bytes()
    assert {"Size: cumsum, columns", "0.01", "10"} <= words(tmp_path / "a/size.svg")


def test_a_lost_worker_costs_only_its_cell(module, monkeypatch):
    def serve(pipe):
        with pipe, contextlib.suppress(EOFError):
            while (name := pipe.recv()[0]) != cells[1][0]:
                pipe.send(({"stock": 1.0}, name != cells[2][0]))

    def start(*_):
        ours, theirs = multiprocessing.Pipe()
        started.append(threading.Thread(target=serve, args=(theirs,), daemon=True))
        started[-1].start()
        return ours

    started = []
    cells = [(f"graph, width 128, skew {skew}", "stock") for skew in (1, 2, 5, 10)]
    monkeypatch.setattr(module("pool"), "_start", start)
    monkeypatch.setattr(module("pool"), "ENVIRONMENT", {})
    results = dict(module("pool").measured(cells, workers=1, tiny=True))
    assert [[*results[cell]] for cell in cells] == [["stock"], ["stock failed"], *[["stock"]] * 2]
    assert len(started) == 3


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--only", "("], "not a regular expression"),
        (["--jobs", "0"], "at least 1"),
        (["--resume"], "needs --json"),
        (["--tiny", "--only", "no such case"], "No case matches"),
        (["--load", __file__], "is not a report"),
    ],
)
def test_bad_flags_are_named(main, capsys, args, message):
    with pytest.raises(SystemExit) as stop:
        main(*args)
    assert message in f"{stop.value} {capsys.readouterr().err}"


@pytest.fixture
def measure(module, monkeypatch):
    """Measures a tiny row in this process."""
    monkeypatch.setenv("ADDPLUG_FORCE", "1")
    devices, tiny = module("devices"), module("inputs").Inputs(tiny=True)
    with torch._inductor.config.patch(cpu_backend="cpp"):  # the interpreter changes it
        device = devices.Gpu() if torch.cuda.is_available() else devices.Interpreter()
        attempt, rows = module("worker")._attempt, module("catalogue").ROWS
        yield lambda name, mode: attempt(
            mode, module("measure").measure, rows[name], mode, tiny, device
        )


@pytest.mark.parametrize("of_libraries", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_model_agrees_with_float64_in_eager(module, measure, of_libraries):
    catalogue = module("catalogue")
    for name, row in catalogue.ROWS.items():
        if row.is_model and (name in catalogue.LIBRARY_ROWS) == of_libraries:
            figures = measure(name, "eager")
            assert 0 < figures["eager error"] < (0.02 if "bf16" in name else 1e-4), name
            assert ("eager gradient error" in figures) == name.endswith("training")


@pytest.mark.slow
def test_each_library_model_is_one_graph(module):
    for name, row in module("catalogue").LIBRARY_ROWS.items():
        with torch.device(DEVICE):
            case = row.make(module("inputs").Inputs(tiny=True))
        compiled = torch.compile(case.fn, backend="eager", fullgraph=True, dynamic=case.dynamic)
        assert compiled(*case.args).requires_grad == name.endswith("training")


def test_a_failure_fills_its_cell(measure):
    assert measure(CUMSUM, "cusparse").keys() == {"cusparse failed"}


def refuses(lock, state):
    with open(lock) as other:
        try:
            fcntl.flock(other, state | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_the_wall_clock_waits_until_no_one_compiles(module, monkeypatch, tmp_path):
    def held(*_):
        seen.append([refuses(tmp_path / "host", way) for way in (fcntl.LOCK_SH, fcntl.LOCK_EX)])

    seen, worker = [], module("worker")
    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)
    monkeypatch.setattr(CachingAutotuner, "_precompile_config", CachingAutotuner._precompile_config)
    monkeypatch.setattr(worker, "compiled_steps", held)
    monkeypatch.setattr(worker, "wall_clock", held)
    device = SimpleNamespace(recover=lambda: True)
    worker._by_the_wall_clock(None, None, device, module("turns").Turns(tmp_path))
    held()
    assert seen == [[False, True], [True, True], [False, False]]


@pytest.mark.slow
def test_the_gpu_is_held_except_to_compile(module, measure, monkeypatch, tmp_path):
    def is_held():
        return refuses(tmp_path / "gpu", fcntl.LOCK_SH)

    def watch(owner, name):
        original, seen = getattr(owner, name), set()
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.add(is_held()) or original(*a, **k))
        return seen

    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)
    launching = watch(CachingAutotuner, "run")
    compiling = watch(GraphLowering, "compile_to_module")
    assembling = watch(CachingAutotuner, "_precompile_config")
    turns = module("turns").Turns(tmp_path)
    turns.forget_compilations()
    before = compilations()
    with turns.alone():
        for name in ("graph, width 128", "graph, width 128, skew 10"):
            assert measure(name, "addplug")["addplug error"] < 1e-6
        with contextlib.suppress(AttributeError):  # only where it is called from matters
            CachingAutotuner._precompile_config(None, None)
    assert (launching, compiling, assembling, is_held()) == ({True}, {False}, {False}, False)
    assert compilations() == before + 1


def test_the_large_programs_are_valid_and_keep_to_their_size(module):
    for seed in range(200):
        program = module("large_programs").draw(seed, 2**10)
        args = program.arguments(program.sizes)
        assert max(arg.numel() for arg in args) <= 2**11, program
        assert all(result.numel() for result in program.function()(*args)), program


@pytest.mark.parametrize(
    "stock, ours, is_cliff",
    [
        (100, 130, True),
        (100, 120, False),
        (5, 14, False),
        (9, "failed", True),
        ("failed", 9, False),
    ],
)
def test_a_cliff_is_much_slower_or_fails(module, stock, ours, is_cliff):
    outcome = module("cliffs").Outcome(7, None, stock, ours)
    assert outcome.is_cliff == is_cliff == str(outcome).startswith("CLIFF 7")


@pytest.mark.slow
def test_the_search_for_cliffs_times_both_backends():
    done = python(str(BENCHMARKS / "cliffs.py"), "0", "3", "--tiny")
    assert "in 3 programs" in done.stdout and done.stdout.count(" µs") == 6, done.stderr[-2000:]


def test_a_worker_that_dies_fails_one_call_and_is_replaced(module):
    workers = module("cliffs").Workers(1)
    first = workers.call(os.getpid)
    assert workers.call(os.getpid) == first
    assert "it died" in workers.call(os._exit, 1)
    assert workers.call(os.getpid) > 0


@pytest.mark.slow
def test_only_time_with_the_gpu_counts_towards_the_limit(tmp_path):
    script = """
import pathlib, sys, time
sys.path.insert(0, sys.argv[1])
from turns import Turns
turns = Turns(pathlib.Path(sys.argv[2]), most_seconds=2)
with turns.alone():
    with turns._aside():
        time.sleep(3)
    print("compiled", flush=True)
    time.sleep(60)
"""
    done = python("-c", script, str(BENCHMARKS), str(tmp_path))
    assert (done.stdout, done.returncode) == ("compiled\n", -signal.SIGALRM), done.stderr[-2000:]
