import runpy
from pathlib import Path

import pytest
import torch
from support.harness import Run, generated_code

from inductor_addplug.autoload import autoload

EXAMPLES = Path(__file__).parents[1] / "examples"
SCATTERS = {"sorted_segments", "atomic_rows", "single_launch"}
SCANS = {"column_walk", "row_walk", "lookback"}


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("ADDPLUG_FORCE", "1")


def run(name):
    """The script's variables, and the templates that it launched."""
    with generated_code() as modules:
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return variables, Run([], "\n".join(modules)).templates


def test_the_graph_network_learns():
    variables, templates = run("graph_network.py")
    assert variables["losses"][-1] < 0.99 * variables["losses"][0]
    assert sum(template in SCATTERS for template in templates) >= 4  # two layers, both ways


def test_routing_fills_each_expert_and_no_more():
    variables, templates = run("expert_routing.py")
    expert, fits, capacity = (variables[name] for name in ("expert", "fits", "capacity"))
    assert torch.equal(expert[fits].bincount(), expert.bincount().clamp(max=capacity))
    assert not fits.all() and variables["error"] < 1e-5
    assert "counting_sort" in templates


def test_the_recurrence_matches_its_steps():
    variables, templates = run("gated_recurrence.py")
    assert variables["error"] < 1e-5
    assert sum(template in SCANS for template in templates) >= 2


def test_the_variable_reaches_an_untouched_script(monkeypatch):
    monkeypatch.setenv("ADDPLUG", "1")
    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", torch._TorchCompileInductorWrapper)
    autoload()  # as `import torch` does
    variables, templates = run("untouched.py")
    assert variables["error"] < 2**-8
    assert SCATTERS & set(templates) and SCANS & set(templates)
