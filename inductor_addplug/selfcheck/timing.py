"""Timing on a GPU, for the demo and the benchmarks."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

_EVICTOR_FLOATS = 2**26  # several times any L2 cache
_CYCLES_A_MILLISECOND = 2_000_000


def device_microseconds(call: Callable[[], Any], runs: int = 9, lead_ms: float = 1.5) -> float:
    """The median device time, from a cold cache and with the host `lead_ms` ahead of the device."""
    evictor = torch.empty(_EVICTOR_FLOATS, device="cuda")
    call()
    times = []
    for _ in range(runs):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        evictor.sum()
        torch.cuda._sleep(int(lead_ms * _CYCLES_A_MILLISECOND))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return float(statistics.median(times))
