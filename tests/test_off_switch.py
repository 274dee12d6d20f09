"""With every family disabled, or on a device that we decline, the generated code is stock's."""

import json

import pytest
import torch
from support.harness import python

from inductor_addplug import hooks
from inductor_addplug.settings import FAMILIES, Settings


def test_the_code_is_stocks_byte_for_byte():
    done = python("-m", "support.off_switch", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    code = json.loads(done.stdout)
    assert "triton_addplug_" in code["plugin"]
    assert code["disabled"] == code["stock"]
    assert code["rocm"] == code["stock_on_rocm"]


@pytest.mark.parametrize(
    ("interpreting", "disable", "is_changed"),
    [("1", (), True), ("1", FAMILIES, False), ("0", (), False)],
    ids=["on", "disabled", "declined"],
)
def test_the_captured_graph_is_left_alone(monkeypatch, interpreting, disable, is_changed):
    def backend(module, inputs):
        before = module.code
        hooks.correct_captured(module, Settings(disable=disable))
        changes.append(module.code != before)
        return module

    def fn(x, alpha):
        return torch.add(x, x, alpha=alpha).cumprod(0)

    monkeypatch.setenv("TRITON_INTERPRET", interpreting)
    changes = []
    torch.compile(fn, backend=backend, dynamic=True)(torch.randn(5, requires_grad=True), 0.5)
    assert changes == [is_changed]
