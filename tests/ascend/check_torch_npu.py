"""The hook under two releases of torch_npu, and what the back end assumes of them."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from toolchain import HOME, MODELS

from inductor_addplug.hardware.targets import ASCENDS

pytestmark = pytest.mark.parametrize("release", ["oldest", "newest"])

OURS = {
    "propagate": ["index_add", "atomic_rows", "_npu_dtype_cast", "gelu", "index", "mul"],
    "int64 cumsum": ["cumsum", "sum_tiles"],
    "reverse scan": ["cumsum", "sum_tiles", "flip", "mul", "relu"],
    "function scan": ["associative_scan", "scan_steps"],
    "embedding backward": ["embedding_dense_backward", "atomic_rows"],
    "in place": ["index_add", "atomic_rows"],
    "row add": ["add", "add_tiles", "tanh"],
    "block add": ["add", "add_tiles", "index"],
    "after a reset": ["cumsum", "sum_tiles"],
}


@pytest.mark.parametrize(
    ("first_import", "backend"),
    [("torch", "addplug"), ("torch", "inductor"), ("torch_npu", "inductor")],
)
def test_graphs_on_an_npu_reach_our_kernels(tmp_path, release, first_import, backend):
    for part in ("opp", "runtime", "compiler"):
        (tmp_path / part).mkdir()
    env = os.environ | {
        "ADDPLUG": str(int(backend == "inductor")),
        "ASCEND_HOME_PATH": str(tmp_path),
        "ASCEND_OPP_PATH": str(tmp_path / "opp"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "TRITON_INTERPRET": "1",
    }
    script = Path(__file__).with_name("under_torch_npu.py")
    command = [
        HOME / release / "bin/python",
        script,
        HOME / release / "vendor",
        first_import,
        backend,
    ]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    results = json.loads(done.stdout.splitlines()[-1])

    for name, (op, template, *fused) in OURS.items():
        result = results[name]
        assert result["right"], name
        assert result["sites"][0][:2] == [op, template] and {*fused} <= {*result["sites"][0]}
        assert result["calls"] and all(call.startswith("addplug.") for call in result["calls"])
    assert results["in place"]["calls"] == ["addplug.ascend_update"]
    assert results["add and reduction"]["calls"] == ["triton"]
    assert results["float64"]["reasons"] == ["Ascend has no torch.float64"]
    assert results["cores"] == 48
    # On its own, torch_npu calls the eager operator, and sums int64 in 32 bits.
    assert "aten.cumsum" in results["left to torch_npu"]["calls"]
    assert results["left to torch_npu"]["narrows"]
    theirs = {"name": "AscendCustomPostPass", "calls": 1}
    assert results["their pass"] == (None if release == "oldest" else theirs)


def test_what_only_its_native_library_shows(release):
    package = HOME / release / "vendor/torch_npu"
    library = (package / "lib/libtorch_npu.so").read_bytes()
    assert re.search(rb"\[ArgSort\] can not support dtype int32 or int64 on AiCore", library)
    assert b"vector_core_num\0" in library
    names = {name.decode() for name in re.findall(rb"\0(Ascend9\w+)(?=\0)", library)}
    for target, chip in ASCENDS.items():
        assert re.match(chip.models, MODELS[target])
        assert any(re.match(chip.models, name) for name in names), names

    operators = (package / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    for used in ("sort.stable", "searchsorted.Tensor", "as_strided", "empty_strided", "zero_"):
        assert re.search(rf"(func:|-) {re.escape(used)}(\(|\n)", operators), used
