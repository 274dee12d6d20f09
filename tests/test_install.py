"""Installing leaves the user's Triton alone, and a missing one is named."""

import re
from pathlib import Path

import pytest
from support.harness import python

from inductor_addplug import npu_backend

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import os, torch, inductor_addplug
print(torch.compile(lambda x: x.cumsum(0) + 1, backend="addplug")(torch.ones(3)).tolist())
os.environ["TRITON_INTERPRET"] = "1"
inductor_addplug.inductor_configs()
"""


def test_triton_is_not_required():
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    (required,) = re.findall(r"^dependencies = (.*)", project, re.M)
    assert "torch" in required and "triton" not in required


@pytest.mark.slow
def test_without_triton_a_cpu_graph_runs_and_kernels_say_what_to_install():
    done = python("-c", WITHOUT_TRITON, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.strip() == "[2.0, 3.0, 4.0]", done.stderr
    assert "needs Triton" in done.stderr and "pip install" in done.stderr


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_an_overwritten_triton_ascend_is_noticed(monkeypatch, tmp_path, is_overwritten):
    (record := tmp_path / "triton_ascend-3.2.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: triton-ascend\n")
    (record / "RECORD").write_text("triton/__init__.py,,6\n")
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton/__init__.py").write_text("another" if is_overwritten else "ascend")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ASCEND_HOME_PATH", "somewhere")
    assert ("overwritten" in npu_backend.unsupported_reason()) == is_overwritten
