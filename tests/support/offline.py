"""Compiles for a GPU that is not there: Inductor's CUDA code, then each config to a binary.

It must run in a process of its own, without the interpreter and without a device.
"""

import ast
import re
import subprocess
import tempfile
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget

import inductor_addplug

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=232_448,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    gcnArchName="",
)
A100 = SimpleNamespace(
    **vars(H100)
    | {"name": "A100", "major": 8, "multi_processor_count": 108}
    | {"shared_memory_per_block_optin": 166_912, "L2_cache_size": 40 << 20}
)
L4 = SimpleNamespace(
    **vars(H100)
    | {"name": "L4", "major": 8, "minor": 9, "multi_processor_count": 58}
    | {"shared_memory_per_block_optin": 101_376, "max_threads_per_multi_processor": 1536}
)
GPU = torch.device("cuda", 0)


def pretend(card):
    capability = 10 * card.major + card.minor
    cores, threads = card.multi_processor_count, card.max_threads_per_multi_processor
    limits = 65_536, threads, 1024, 32
    properties = DeviceProperties("cuda", 0, cores, capability, card.major, *limits)
    DeviceProperties.create = classmethod(lambda cls, device: properties)
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: (card.major, card.minor)
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.is_bf16_supported = staticmethod(lambda including_emulation=False: True)
    torch.utils._triton.triton_hash_with_backend = lambda: "offline"
    triton_helpers.set_driver_to_gpu = lambda: None
    scheduler.has_triton = lambda: True


def without_the_plugin():
    return patch.object(inductor_addplug, "inductor_configs", dict)


class _Generated(BaseException):
    pass


def trace(fn, args, dynamic=False):
    """The graph of `fn`, its fake CUDA inputs, and their mode. `args` are meta tensors."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    metas = [mode.from_tensor(arg, static_shapes=not dynamic) for arg in args]
    with mode:
        # Python's indexing wants a CUDA context, so tracing happens on the meta device.
        module = make_fx(fn, tracing_mode="symbolic" if dynamic else "real")(*metas)
        fakes = [torch.empty_strided(m.shape, m.stride(), dtype=m.dtype, device=GPU) for m in metas]
    for node in module.graph.nodes:
        node.meta.pop("val", None)  # The C++ wrapper would take these for the inputs.
        if node.kwargs.get("device") == torch.device("meta"):
            node.kwargs = {**node.kwargs, "device": GPU}
    module.recompile()
    return module, fakes, mode


def compile_traced(module, fakes, mode, options=None):
    options = {"fx_graph_cache": False, "joint_graph_constant_folding": False, **(options or {})}
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        patches = inductor_addplug.inductor_configs(options)
        return compile_fx(module, fakes, config_patches=patches)


def generate_traced(traced, options=None):
    """The module that Inductor would load."""

    def stop(graph):
        raise _Generated(graph.codegen()[0].value)

    try:
        with patch.object(GraphLowering, "compile_to_module", stop):
            compile_traced(*traced, options)
    except _Generated as generated:
        return generated.args[0]
    raise AssertionError("no code was generated")


def generate(fn, args, dynamic=False, options=None):
    return generate_traced(trace(fn, args, dynamic), options)


def compiled_late(fn, args, dynamic):
    """For each kernel that the module asks for, whether the workers had not yet been given it."""
    with (
        patch.object(AsyncCompile, "use_process_pool", return_value=True),
        patch.object(AsyncCompile, "wakeup"),
        patch.object(AsyncCompile, "triton") as submit,
    ):
        code = generate(fn, args, dynamic)
    given = {call.args[1] for call in submit.call_args_list}
    asked = re.findall(r"async_compile.triton\('\w+', ('''.*?''')", code, re.S)
    return [ast.literal_eval(source) not in given for source in asked]


def binaries(name, source):
    """What each config of a kernel needs, and its accesses to global memory."""
    tuner = getattr(PyCodeCache.load(source), name)
    for config in tuner.configs:
        meta = tuner._create_compile_meta(config)
        kernel = triton.compile(
            triton.compiler.ASTSource(
                tuner.fn, meta["signature"], meta["constants"], meta["configs"][0]
            ),
            target=GPUTarget("cuda", meta["cc"], 32),
            options=tuner._create_compile_options(config, meta),
        )
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
            dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        accesses = re.findall(r"\b(LDGSTS|LDG|STG|REDG|ATOMG)\.E(\S*)", dump)
        yield {
            "config": {**config.kwargs, "num_warps": config.num_warps},
            "architecture": re.search(r"sm_\d+", dump)[0],
            "shared": kernel.metadata.shared,
            "registers": int(re.search(r"REG:(\d+)", dump)[1]),
            "widens_an_overflow": bool(re.search(r"mul\.wide.*, 2147483648;", kernel.asm["ptx"])),
            "atomic_columns": _columns_of_atomics(kernel.asm["ttgir"]),
            "acquires": len(re.findall(r"CCTL\.IVALL", dump)),
            "spills": len(re.findall(r"\bSTL\b", dump)),
            "accesses": Counter(
                f"{kind.replace('GSTS', 'G')}{_bits(tail)}" for kind, tail in accesses
            ),
        }


def _columns_of_atomics(ttgir):
    """How many neighbouring columns a thread takes in the first atomic on a tile, if any."""
    atomic = re.search(r"tt.atomic_rmw.*?(#blocked\d*)", ttgir)
    layout = atomic and re.search(rf"{atomic[1]} = .*?sizePerThread = \[.*?(\d+)\]", ttgir)
    return layout and int(layout[1])


def _bits(modifiers):
    if re.search(r"\.128|F32x4", modifiers):
        return 128
    width = re.search(r"\.[US]?(8|16|64)\b", modifiers)
    return int(width[1]) if width else 32


def describe(fn, args, dynamic=False, kind="addplug"):
    code = generate(fn, args, dynamic)
    found = re.findall(rf"async_compile.triton\('(triton_{kind}_\w+)', ('''.*?''')", code, re.S)
    sources = [(name, ast.literal_eval(text)) for name, text in found]
    calls = code[code.index("def call(") :]
    return {
        "launches": re.findall(r"(\w+)(?<!idle)_\d+\.run\(", calls)
        + re.findall(r"= (torch\.ops\.[\w.]+)\(", calls),
        "allocations": re.findall(r"empty_strided_cuda\(\((.*?)\)", calls),
        "binaries": {
            name: list(binaries(name, source)) for name, source in sources if "idle" not in name
        },
    }
