"""What a call costs on a GPU. The benchmarks measure with these too."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], Any]
Key = TypeVar("Key")
# It runs so many steps back to back, and returns the seconds that they took.
Block = Callable[[int], float]

_TURNS = 9
_SECONDS_A_TURN = 0.02


def seconds(call: Call, count: int) -> float:
    """By the wall clock, until the device has finished. As in a loop, no call waits for it."""
    _wait()
    began = time.perf_counter()
    for _ in range(count):
        call()
    _wait()
    return time.perf_counter() - began


def wall_microseconds(blocks: Mapping[Key, Block]) -> dict[Key, float]:
    """The median time of each one's step. They take turns, because a host's speed drifts.

    Call it before `device_events`, since the profiler can leave later launches slower.
    """
    counts = {key: max(1, round(_SECONDS_A_TURN / block(1))) for key, block in blocks.items()}
    turns = [{key: blocks[key](count) for key, count in counts.items()} for _ in range(_TURNS)]
    return {
        key: 1e6 * statistics.median(turn[key] for turn in turns) / count
        for key, count in counts.items()
    }


def start_profiler() -> None:
    """Its first use is slow, and must not be one that counts."""
    device_events(lambda: torch.ones(1, device="cuda"))


def device_events(call: Call) -> list[Any]:
    """The kernels, copies and fills, each with its `name` and `device_time`."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        call()
        torch.cuda.synchronize()
    return [
        event
        for event in trace.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]


def peak_mib(call: Call) -> float:
    """Beyond what was allocated before: results count, inputs and weights do not."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
