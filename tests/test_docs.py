import importlib
import re
import runpy
from pathlib import Path

import pytest
from support.harness import DEVICE, Run, generated_code

DOCS = Path(__file__).parents[1] / "docs"
ADDS = {"flat_tiles", "row_tiles"}
MAMBA = "Hugging Face's recurrent models"


def samples(page):
    """Each is named after the heading above it."""
    for section in re.split(r"^##+ ", (DOCS / page).read_text(), flags=re.M):
        heading = section.partition("\n")[0].lstrip("# ")
        for sample in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
            yield heading, sample


def run(sample, folder):
    assert "assert " in sample
    (folder / "sample.py").write_text(sample)
    return runpy.run_path(str(folder / "sample.py"))


@pytest.mark.parametrize("page", ["use.md", "operators.md"])
def test_the_samples_run(page, tmp_path):
    assert [run(sample, tmp_path) for _, sample in samples(page)]


GUIDE = dict(samples("guide.md"))


@pytest.fixture
def scatters_and_scans(tmp_path, monkeypatch):
    """Runs a sample of the guide, and returns those of our templates that it launched."""

    def launched(heading):
        with generated_code() as modules:
            run(GUIDE[heading], tmp_path)
        return set(Run([], "".join(modules)).templates) - ADDS

    monkeypatch.setenv("ADDPLUG_FORCE", "1")
    return launched


@pytest.mark.slow
@pytest.mark.parametrize("heading", [heading for heading in GUIDE if heading != MAMBA])
def test_the_guides_samples_reach_our_kernels(heading, scatters_and_scans):
    assert scatters_and_scans(heading)


@pytest.mark.slow
def test_the_guides_mamba_does_not_unroll_its_loop(scatters_and_scans, monkeypatch):
    def noted(*args, **kwargs):
        calls.append(kwargs["dim"])
        return scan(*args, **kwargs)

    home = importlib.import_module("torch._higher_order_ops.associative_scan")
    calls, scan = [], home.associative_scan
    monkeypatch.setattr(home, "associative_scan", noted)
    mamba = importlib.import_module("transformers.models.mamba.modeling_mamba")
    # The sample replaces this function, and the benchmarks may have done so already.
    original = importlib.import_module("transformers.utils.import_utils").is_torchdynamo_exporting
    monkeypatch.setattr(mamba, "is_torchdynamo_exporting", original)
    assert bool(scatters_and_scans(MAMBA)) == (DEVICE == "cuda")
    assert calls == [2]
