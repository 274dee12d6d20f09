"""Every template under NVIDIA's `compute-sanitizer`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.every_template import CASES
from support.harness import DEVICE, environment

import inductor_addplug

TEMPLATES = Path(inductor_addplug.__file__).with_name("templates")
SCRIPT = Path(__file__).parent / "support/every_template.py"
PROCESSES = 6

pytestmark = pytest.mark.skipif(
    DEVICE != "cuda" or not shutil.which("compute-sanitizer"),
    reason="it needs a GPU and compute-sanitizer",
)


def run_every_template(folder, *launchers):
    """Under each launcher, all at once. Returns each one's output."""
    runs = {}
    for number, launcher in enumerate(launchers):
        for first in range(PROCESSES):
            log, cases = folder / f"{number}.{first}.log", range(first, len(CASES), PROCESSES)
            with log.open("w") as output:
                runs[log] = subprocess.Popen(
                    [*launcher, sys.executable, SCRIPT, *map(str, cases)],
                    # Each tensor gets an allocation of its own, so that its ends are guarded.
                    env=environment(PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
                    stdout=output,
                    stderr=output,
                )
    failed = [log.read_text()[:3000] for log, run in runs.items() if run.wait()]
    assert not failed, "\n".join(failed)
    return [
        "".join(log.read_text() for log in folder.glob(f"{number}.*.log"))
        for number in range(len(launchers))
    ]


def sanitizer(tool):
    return [
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "9"),
        *("--kernel-name", "kns=addplug", "--target-processes", "application-only"),
        *("--launch-timeout", "300"),  # it hangs if importing torch takes longer
    ]


def test_every_template_is_clean(tmp_path):
    run_every_template(tmp_path, [])  # compiles once for both tools
    for output in run_every_template(tmp_path, sanitizer("memcheck"), sanitizer("racecheck")):
        lines = output.splitlines()
        ran = {name for line in lines if line.startswith("ran ") for name in line.split()[1:]}
        paths = (path for path in TEMPLATES.rglob("*.py.jinja") if path.parent.name != "npu")
        assert ran == {path.name.split(".")[0] for path in paths}
