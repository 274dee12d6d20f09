"""What users have stored must open. `saved/format1` was written by commit 8995250."""

import json
import pickle
from pathlib import Path

import torch
from support.harness import (
    DEVICE,
    FORCE,
    Run,
    assert_matches,
    generated_code,
    plugged,
    python,
    rand,
)

from inductor_addplug import ops
from inductor_addplug.autoload import autoload

FORMAT_1 = Path(__file__).parent / "saved/format1"


def what_was_exported(x, gate, index, counters, totals):
    running = ops.scan(x, 0, "max", reverse=True, starts=gate[:, 0] > 0.5)
    states = ops.linear_recurrence(gate, x, 1)
    return running, states, ops.fetch_add(counters, index, 1), ops.fetch_add(totals, index, x)


def test_an_exported_program(deterministic):
    program = torch.export.load(FORMAT_1 / "program.pt2")
    operators = {str(node.target) for node in program.graph.nodes}
    assert {f"addplug.{name}.default" for name in ("scan", "rank", "replay")} <= operators
    args, _ = program.example_inputs
    want = what_was_exported(*(arg.clone() for arg in args))
    torch.testing.assert_close(program.module()(*(arg.clone() for arg in args)), want)
    if DEVICE == "cpu":  # Its device is written into it.
        program.graph.eliminate_dead_code()  # Dynamo cannot trace export's `promote_types`.
        with generated_code() as modules:
            torch.testing.assert_close(plugged(program.module())(*args), want)
        assert "serial_fetch_add" in Run([], "".join(modules)).templates


def test_the_benchmarks_figures(tmp_path):
    saved, script = FORMAT_1 / "results.json", Path(__file__).parents[1] / "benchmarks/run.py"
    done = python(str(script), "--load", str(saved), "--out", str(tmp_path))
    assert done.returncode == 0, done.stderr
    figures = json.loads(saved.read_text())
    assert json.loads((tmp_path / "results.json").read_text()) == figures
    row = next(line for line in done.stdout.splitlines() if "cumsum, rows" in line)
    assert all(
        f"{figures['rows']['cumsum, rows'][mode]:,.0f}" in row for mode in ("stock", "addplug")
    )


def test_a_module_that_was_compiled_under_the_variable_pickles(monkeypatch):
    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", torch._TorchCompileInductorWrapper)
    monkeypatch.setenv("ADDPLUG", "1")
    autoload()
    x = rand(4, 8)
    restored = pickle.loads(pickle.dumps(torch.compile(Running(), options=FORCE)))
    with generated_code() as modules:
        assert_matches(restored(x), x.double().cumsum(0))
    assert Run([], "".join(modules)).templates == ["column_walk"]


class Running(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(0)


def running(x):
    return x.cumsum(0)


def test_aot_compile_saves_and_loads(tmp_path):
    x, path = rand(4, 8), tmp_path / "running.bin"
    with torch._dynamo.config.patch(enable_aot_compile=True), generated_code() as modules:
        compiled = torch.compile(running, backend="addplug", options=FORCE, fullgraph=True)
        compiled.aot_compile(((x,), {})).save_compiled_function(str(path))
        torch.compiler.reset()
        with path.open("rb") as file:
            assert_matches(torch.compiler.load_compiled_function(file)(x), x.double().cumsum(0))
    assert "column_walk" in Run([], "".join(modules)).templates
