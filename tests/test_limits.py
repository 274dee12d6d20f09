"""Smaller cards, larger sizes, longer graphs and awkward names.

`ALL_CARDS=1` compiles every case of `gpu_code_cases.py` for the smaller cards.
"""

import json
import os
import runpy
from unittest.mock import patch

import pytest
import torch
from support.gpu_code_cases import CASES
from support.harness import FORCE, check, picks, python, rand
from support.offline_limits import GROWING
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import inductor_addplug
from inductor_addplug.graph.guards import is_below
from inductor_addplug.passes import siblings

offline = pytest.mark.xdist_group("offline_limits")
# Pipelined loads, and atomics that only an H100 can vectorise.
FOR_SMALLER_CARDS = list(CASES) if os.environ.get("ALL_CARDS") else ["columns", "narrow_graph"]


@pytest.fixture(scope="module")
def compiled():
    done = python(
        "-m",
        "support.offline_limits",
        *FOR_SMALLER_CARDS,
        TRITON_INTERPRET=None,
        CUDA_VISIBLE_DEVICES="",
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.slow
@offline
@pytest.mark.parametrize(
    ("card", "architecture", "shared_bytes"), [("A100", "sm_80", 166_912), ("L4", "sm_89", 101_376)]
)
def test_every_config_fits_a_smaller_card(compiled, card, architecture, shared_bytes):
    for case in FOR_SMALLER_CARDS:
        kernels = compiled[card][case]["binaries"]
        assert kernels, case
        for name, binaries in kernels.items():
            for binary in binaries:
                assert binary["architecture"] == architecture
                assert binary["shared"] <= shared_bytes, (case, name, binary)


@pytest.mark.slow
@offline
@pytest.mark.parametrize("card", ["A100", "L4"])
def test_without_vector_atomics_a_thread_takes_one_column(compiled, card):
    (binaries,) = compiled[card]["narrow_graph"]["binaries"].values()
    assert {binary["atomic_columns"] for binary in binaries} == {1}


@pytest.mark.slow
@offline
@pytest.mark.parametrize("case", GROWING)
def test_ten_times_the_work_takes_no_more_than_its_share(compiled, case):
    usual, larger = compiled[case]
    for cost in (usual, larger):
        assert cost["allocated"] <= 1.5 * cost["operands"]
    assert larger["launches"] <= usual["launches"] + 2
    assert larger["programs"] < 2**31 // 100


def test_grouping_scans_walks_the_graph_once_for_each():
    def fn(x):
        for _ in range(6):
            x = x.cumsum(0).sin()
        return x

    with patch.object(siblings, "ancestors", wraps=siblings.ancestors) as walks:
        check(fn, rand(3, 8).double(), runs="column_walk", slack=100)
    assert walks.call_count == 6


AWKWARD = "'''\"\"\"\\ {{ 1 // 0 }} {% x %} %s {0}\x1b[2J\nraise SystemExit #"
MODEL = """
import torch

class Model(torch.nn.Module):
    def forward(self, größe, INDEX, tl):
        return größe.index_add(0, INDEX, tl * getattr(self, name)).cumsum(0)
"""


def test_names_and_paths_stay_text(tmp_path):
    path = tmp_path / f"{AWKWARD.replace('/', '').replace(chr(10), ' ')}.py"
    path.write_text(MODEL)
    name = AWKWARD.replace("\n", " ")
    model = runpy.run_path(str(path), {"name": name})["Model"]()
    args = rand(5, 8), picks(5, 3), rand(3, 8)
    setattr(model, name, 2)
    type(model).__name__ = type(model).__qualname__ = AWKWARD
    check(model, *args, runs="column_walk")
    report = inductor_addplug.explain(model, options=FORCE)(*args)
    assert {site.source for site in report.sites} == {f"{path}:6"}
    lines = str(report).splitlines()
    assert all(line.isprintable() for line in lines)
    assert sum("raise SystemExit" in line for line in lines) == len(report.sites)


@pytest.mark.parametrize("graph", ["usual", "exported", "late backward"])
def test_a_limit_rests_on_a_guard_only_where_guards_are_checked(graph):
    sizes = ShapeEnv()
    size = FakeTensorMode(shape_env=sizes).from_tensor(torch.empty(5), static_shapes=False).size(0)
    if graph == "late backward":
        sizes.freeze()
    with V.set_aot_compilation(graph == "exported"):
        assert is_below(size, 100) == bool(sizes.guards) == (graph == "usual")
        assert is_below(5, 100)
