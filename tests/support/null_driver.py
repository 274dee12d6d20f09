"""A CUDA driver that launches nothing, so that a GPU's whole path runs on a machine without one.

Kernels are really compiled, loaded, tuned and called. Buffers lie on the CPU, and results mean
nothing. It must run in a process of its own.
"""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from torch._dynamo import testing
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_heuristics
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from triton.compiler.compiler import CompiledKernel

from inductor_addplug.versions import is_before
from support import offline

launched = []  # the names of the kernels, in order


class StaticLauncher:
    """Stands in for `torch._C._StaticCudaLauncher`. A kernel's handle is its name."""

    @staticmethod
    def _load_kernel(path, name, *_):
        usage = 32, 0  # registers and spills
        return (name, *usage) if is_before("torch", "2.13") else (name, name, *usage)

    @staticmethod
    def _unload_kernel(_):
        pass

    @staticmethod
    def _launch_kernel(name, x, y, z, warps, shared, codes, args, *_):
        are_pointers = [arg is None or torch.is_tensor(arg) for arg in args]
        assert are_pointers == [code == "O" for code in codes], (name, codes, args)
        assert all(isinstance(extent, int) and extent > 0 for extent in (x, y, z)), name
        launched.append(name)


def _fast_launcher(name, warps, shared, codes, *_):
    def launch(x, y, z, stream, *args):
        StaticLauncher._launch_kernel(name, x, y, z, warps, shared, codes, args)

    return launch


def _load_with_triton(kernel):
    """The C++ wrappers tune through Triton's own launcher."""
    vars(kernel).update(module=None, function=kernel.name, n_regs=32, n_spills=0)
    kernel._run = lambda *_: launched.append(kernel.name)


def _zeros(size, stride, *args, **kwargs):
    (dtype,) = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.dtype))
    return torch.empty_strided(size, stride, dtype=dtype).zero_()


def _time(fn, **_):
    fn()
    return 1.0


def install():
    offline.pretend(offline.H100)
    torch._C._StaticCudaLauncher, torch._C._FastCudaLauncher = StaticLauncher, _fast_launcher
    CompiledKernel._init_handles = _load_with_triton
    torch._C._dynamo.guards._empty_strided_cuda = testing.rand_strided = _zeros
    AlgorithmSelectorCache.generate_example_value = staticmethod(_zeros)
    triton_heuristics.benchmarker = SimpleNamespace(benchmark=_time, benchmark_gpu=_time)

    def first(*_):
        """The first card, or the default stream."""
        return 0

    torch._C._cuda_getCurrentRawStream = first
    for name in ("set_device", "current_device", "synchronize", "_sleep"):
        setattr(torch.cuda, name, first)
    names = "get_raw_stream", "current_device", "exchange_device", "maybe_exchange_device"
    for name in (*names, "synchronize"):
        setattr(CudaInterface, name, staticmethod(first))
    torch.cuda._DeviceGuard = contextlib.nullcontext
    torch.cuda.Event = lambda **_: Mock(elapsed_time=lambda _: 1.0)
    torch.cuda.current_stream = lambda *_: Mock(device="cpu", cuda_stream=0)


def load(fn, args, dynamic=False, options=None):
    """The loaded wrapper, as a function that calls it on zeros and returns what it launched."""
    modules, compile_to_module = [], GraphLowering.compile_to_module

    def keep(graph):
        modules.append(compile_to_module(graph))
        return modules[-1]

    with patch.object(GraphLowering, "compile_to_module", keep):
        offline.compile_traced(*offline.trace(fn, args, dynamic), options)

    def call():
        launched.clear()
        modules[0].call([_zeros(arg.shape, arg.stride(), arg.dtype) for arg in args])
        return list(launched)

    return call
