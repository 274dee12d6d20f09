"""Every template under NVIDIA's `compute-sanitizer`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from every_template import CASES
from harness import DEVICE

import inductor_addplug

TEMPLATES = Path(inductor_addplug.__file__).with_name("templates")
PROCESSES = 5

pytestmark = pytest.mark.skipif(
    DEVICE != "cuda" or not shutil.which("compute-sanitizer"),
    reason="it needs a GPU and compute-sanitizer",
)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_every_template_is_clean(tool):
    command = [
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "9"),
        *("--kernel-name", "kns=addplug", "--target-processes", "application-only"),
        *(sys.executable, Path(__file__).with_name("every_template.py")),
    ]
    runs = [
        subprocess.Popen(
            [*command, *map(str, range(first, len(CASES), PROCESSES))],
            # Each tensor gets an allocation of its own, so that its ends are guarded.
            env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for first in range(PROCESSES)
    ]
    outputs = [run.communicate()[0] for run in runs]
    print(*(output[:1500] + output[1500:][-1500:] for output in outputs), sep="\n")
    assert [run.returncode for run in runs] == [0] * PROCESSES
    lines = "".join(outputs).splitlines()
    ran = {name for line in lines if line.startswith("ran ") for name in line.split()[1:]}
    assert ran == {path.name.split(".")[0] for path in TEMPLATES.glob("*.py.jinja")}
