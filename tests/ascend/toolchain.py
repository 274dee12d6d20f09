"""Huawei's compilers as a stand-in for the chip: each launch is compiled, and runs on the CPU."""

import atexit
import ctypes
import functools
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

HOME = Path(os.environ.get("ASCEND_CHECK_HOME", Path(__file__).parents[2] / ".ascend"))
MODELS = {"ascend-a2": "Ascend910B4", "ascend-a3": "Ascend910_9382", "ascend-a5": "Ascend910_9589"}
POINTEES = {
    **{torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.uint8: "u8"},
    **{torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
}
# LLVM moves bf16 scalars through fp32 and back, by a function that GCC 12's library lacks.
_NARROW_TO_BFLOAT16 = "\n.text\n__truncsfbf2: psrld $16, %xmm0\nret\n"


@dataclass(frozen=True)
class Compiled:
    linalg: str
    hivm: str
    log: str

    @property
    def faults(self):
        overflows = re.findall(r"ub overflow.*", self.log)
        return overflows or ([] if self.hivm else [self.log[-3000:]])

    @property
    def slow_paths(self):
        found = {
            "lock": "sync_block_lock(" in self.hivm.replace("private @sync_block_lock(", ""),
            "discrete access": "ExtractedLoadOrStore" in self.linalg,
            "scalar loop": _has_scalar_loop(self.hivm),
        }
        return {name for name, is_there in found.items() if is_there}


def _has_scalar_loop(hivm):
    """An innermost loop that stores single elements into the Unified Buffer, and calls nothing."""
    loops = re.findall(r"^( *)(?:%\S+ = )?scf\.for .*\n((?:\1 (?!.*scf\.for).*\n)+)\1}", hivm, re.M)
    return any(
        re.search(r"memref\.store .*<ub>", body) and "call @" not in body for _, body in loops
    )


@functools.cache
def _server():
    command = [HOME / "compilers/bin/python", Path(__file__).with_name("compile_server.py")]
    env = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "PYTHONPATH")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, env=env, text=True, **pipes)
    atexit.register(server.communicate)
    return server


@functools.cache
def compile_kernel(name, source, signature, target):
    request = {"name": name, "source": source, "signature": signature, "model": MODELS[target]}
    server = _server()
    print(json.dumps(request), file=server.stdin, flush=True)
    if not (answer := server.stdout.readline()):
        _server.cache_clear()
        raise AssertionError(f"Triton-Ascend's front end rejects this kernel:\n{source}")
    return Compiled(**json.loads(answer))


def signature_of(launch, tensors):
    numbers = ["i32" if -(2**31) <= number < 2**31 else "i64" for number in launch.numbers]
    return (*(f"*{POINTEES[tensor.dtype]}" for tensor in tensors), *numbers)


def _cumsum_function(found):
    """Huawei's `cumsum` is a library call. This body is ours, and scans the first of two axes."""
    name, steps, lanes, element = found.groups()
    tile, add = f"tensor<{steps}x{lanes}x{element}>", "addi" if element[0] == "i" else "addf"
    return f"""func.func private @{name}(%terms: {tile}, %axis: i32, %reverse: i1) -> {tile} {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %steps = arith.constant {steps} : index
      %lanes = arith.constant {lanes} : index
      %copy = bufferization.alloc_tensor() copy(%terms) : {tile}
      %sums = scf.for %step = %one to %steps step %one iter_args(%outer = %copy) -> {tile} {{
        %mirror = arith.subi %steps, %step : index
        %down = arith.subi %mirror, %one : index
        %up = arith.subi %step, %one : index
        %here = arith.select %reverse, %down, %step : index
        %previous = arith.select %reverse, %mirror, %up : index
        %row = scf.for %lane = %zero to %lanes step %one iter_args(%inner = %outer) -> {tile} {{
          %a = tensor.extract %inner[%previous, %lane] : {tile}
          %b = tensor.extract %inner[%here, %lane] : {tile}
          %sum = arith.{add} %a, %b : {element}
          %next = tensor.insert %sum into %inner[%here, %lane] : {tile}
          scf.yield %next : {tile}
        }}
        scf.yield %row : {tile}
      }}
      return %sums : {tile}
    }}"""


def _llvm(tool, *arguments, text):
    command = [HOME / "mlir/bin" / tool, *arguments]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@functools.cache
def _native(name, linalg):
    text = re.sub(r".*annotation\.mark .*\n", "", linalg)
    declaration = r"func\.func private @(triton_cumsum\w*)\(tensor<(\d+)x(\d+)x(\w+)>.*"
    text = re.sub(declaration, _cumsum_function, text)
    to_buffers = "--inline --convert-elementwise-to-linalg --empty-tensor-to-alloc-tensor"
    to_buffers += " --one-shot-bufferize=allow-return-allocs-from-loops"
    text = _llvm("mlir-opt", *to_buffers.split(), text=text)
    # Strided copies would call MLIR's run-time library.
    copy = r"memref\.copy (%\S+), (%\S+) : (memref<.*>) to (memref<.*>)"
    text = re.sub(copy, r"linalg.copy ins(\1 : \3) outs(\2 : \4)", text)
    to_llvm = [
        *("convert-linalg-to-loops", "expand-strided-metadata", "lower-affine"),
        *("convert-scf-to-cf", "arith-expand=include-bf16", "convert-math-to-llvm"),
        *("convert-math-to-libm", "convert-to-llvm", "reconcile-unrealized-casts"),
    ]
    text = _llvm("mlir-opt", *(f"--{step}" for step in to_llvm), text=text)
    text = _llvm("mlir-translate", "--mlir-to-llvmir", text=text)
    assembly = _llvm("llc", "-O0", "--relocation-model=pic", text=text) + _NARROW_TO_BFLOAT16
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        link = ["gcc", "-shared", "-x", "assembler", "-", "-lm", "-o", library.name]
        subprocess.run(link, input=assembly, text=True, check=True)
        return ctypes.CDLL(library.name)[name]


def run_on_cpu(launch, tensors, compiled):
    """The programs run one after another."""
    kernel, arguments = _native(launch.name, compiled.linalg), []
    # A lock and a workspace come first. A buffer is two pointers, an offset, a size and a stride.
    for address in (0, 0, *(tensor.data_ptr() for tensor in tensors)):
        arguments += map(ctypes.c_int64, (address, address, 0, 0, 1))
    arguments += map(ctypes.c_int64, launch.numbers)
    for program in range(launch.programs):
        kernel(*arguments, *map(ctypes.c_int32, (launch.programs, 1, 1, program, 0, 0)))
