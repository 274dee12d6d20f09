"""Runs in the toolchain's environment: for each kernel on stdin, says what Huawei's compilers made.

Without CANN there is no binary, so success means that the last IR, HIVM, was written.
"""

import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend.compiler import AscendBackend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TOOLS = Path(ascendnpuir.__file__).parent / "bin"


def lower_to_linalg(kernel, signature, model, is_a5):
    target = GPUTarget("npu", model, 0)
    backend, context, stages = AscendBackend(target), ir.context(), {}
    # These defaults come from the installed card, of which there is none.
    options = backend.parse_options(
        {"compile_on_910_95": is_a5, "enable_select_analysis": is_a5, "multibuffer": not is_a5}
    )
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    code = ASTSource(kernel, dict(zip(kernel.arg_names, signature, strict=True))).make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    metadata = vars(options) | {"target": target}
    for stage in ("ttir", "ttadapter"):
        code = stages[stage](code, metadata)
    return code


def compile_kernel(folder, name, source, signature, model):
    is_a5 = model.startswith("Ascend910_95")
    (folder / "kernel.py").write_text(source)
    kernel = runpy.run_path(str(folder / "kernel.py"))[name]
    try:
        linalg = lower_to_linalg(kernel, signature, model, is_a5)
    except subprocess.CalledProcessError as error:
        return {"linalg": "", "hivm": "", "log": error.stderr.decode()}
    (folder / "kernel.mlir").write_text(re.sub(r', mix_mode = "\w+"', "", linalg))
    switches = {
        "target": model,
        "enable-auto-multi-buffer": not is_a5,
        **{f"enable-{stage}-compile": True for stage in ("hfusion", "hivm", "triton-kernel")},
        "enable-tuning-mode": True,  # or it would answer an overflow by turning optimisations off
        "save-temps": folder,
    }
    done = subprocess.run(
        [
            "bishengir-compile",
            "kernel.mlir",
            *(f"--{k}={v}" for k, v in switches.items()),
            "-o",
            "k",
        ],
        cwd=folder,
        env=os.environ | {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    saved = folder / "module.hivm.opt.mlir"
    return {
        "linalg": linalg,
        "hivm": saved.read_text() if saved.exists() else "",
        "log": done.stdout,
    }


if __name__ == "__main__":
    for request in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(compile_kernel(Path(scratch), **json.loads(request))), flush=True)
