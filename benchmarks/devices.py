"""What a call costs on a GPU, and the stand-in that rehearses a run without one."""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.profiler import ProfilerActivity, profile

from inductor_addplug.hardware.timing import device_microseconds

Call = Callable[[], Any]


class Gpu:
    name = "cuda"
    microseconds = staticmethod(device_microseconds)

    def launches(self, call: Call) -> list[str]:
        """The names of the kernels, copies and fills."""
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            call()
            torch.cuda.synchronize()
        return [
            event.name
            for event in trace.events()
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        ]

    def peak_mib(self, call: Call) -> float | None:
        """Beyond what was allocated before: results count, inputs and weights do not."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def recover(self) -> bool:
        """Frees memory for other processes. False if a kernel's fault has ruined the context."""
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True


class Interpreter:
    """Its times are the host's, and it sees only Triton's kernels."""

    name = "cpu"

    def __init__(self) -> None:
        from inductor_addplug.workarounds import interpreter

        interpreter.install()
        torch._inductor.config.cpu_backend = "triton"

    def microseconds(self, call: Call, lead_ms: float = 0) -> float:
        began = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - began)

    def launches(self, call: Call) -> list[str]:
        original = CachingAutotuner.run
        with patch.object(CachingAutotuner, "run", autospec=True, side_effect=original) as run:
            call()
        return [launch.args[0].inductor_meta["kernel_name"] for launch in run.call_args_list]

    def peak_mib(self, call: Call) -> float | None:
        return None

    def recover(self) -> bool:
        return True
