"""What a call costs on a GPU, and the stand-in that rehearses a run without one."""

from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_addplug.comparison import meters
from inductor_addplug.comparison.meters import Call
from inductor_addplug.hardware.timing import device_microseconds


class Gpu:
    name = "cuda"
    microseconds = staticmethod(device_microseconds)
    peak_mib = staticmethod(meters.peak_mib)

    def launches(self, call: Call) -> list[str]:
        """The names of the kernels, copies and fills."""
        return [event.name for event in meters.device_events(call)]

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
        return 1e6 * meters.seconds(call, 1)

    def launches(self, call: Call) -> list[str]:
        original = CachingAutotuner.run
        with patch.object(CachingAutotuner, "run", autospec=True, side_effect=original) as run:
            call()
        return [launch.args[0].inductor_meta["kernel_name"] for launch in run.call_args_list]

    def peak_mib(self, call: Call) -> float | None:
        return None

    def recover(self) -> bool:
        return True
