"""Timing work on a GPU, without the host's time to launch it."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

_EVICTOR_BYTES = 2**28  # This is several times any L2 cache.
_CYCLES_A_MILLISECOND = 2_000_000
_GOOD_SHARE = 0.85  # of the rated bandwidth, of which a plain copy reaches about 0.9
_SLACK_MICROSECONDS = 10  # The events show about half of this for a kernel that does nothing.


def is_near_bandwidth(microseconds: float, moved_bytes: float) -> bool:
    """Whether no kernel could move so many bytes much faster on the current card."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    # The clock is in kHz and the bus in bits, and memory moves data twice in each cycle.
    rated = 2 * card.memory_clock_rate / 1e3 * card.memory_bus_width / 8  # bytes a microsecond
    return bool(microseconds <= _SLACK_MICROSECONDS + moved_bytes / (_GOOD_SHARE * rated))


def device_microseconds(call: Callable[[], Any], runs: int = 9, lead_ms: float = 1.5) -> float:
    """The median time of a call, after one that warms up."""
    call()
    times = time_calls(lambda: call, runs, lead_ms, _EVICTOR_BYTES)
    return float(statistics.median(times))


def time_calls(
    prepare: Callable[[], Callable[[], Any]], runs: int, lead_ms: float, evictor_bytes: int
) -> list[float]:
    """The microseconds of each call that `prepare` returns.

    Before each, a read of `evictor_bytes` clears the cache, and the device idles for `lead_ms`
    so that the host gets ahead of it.
    """
    stream = torch.cuda.current_stream()
    evictor = torch.empty(evictor_bytes // 4, dtype=torch.float32, device=stream.device)
    times = []
    for _ in range(runs):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call = prepare()
        evictor.sum()
        torch.cuda._sleep(int(lead_ms * _CYCLES_A_MILLISECOND))
        start.record()
        call()
        end.record()
        del call  # What it holds must be freed before the next is prepared.
        stream.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return times
