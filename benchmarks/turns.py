"""Lets processes compile side by side, yet time and tune with the GPU to themselves.

A process holds a file lock for all that it does on the GPU, and lets go only while it compiles.
The wall clock needs idle cores too, so a second lock stands for the host.
"""

import contextlib
import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_addplug.hardware.timing import device_microseconds


class Turns:
    def __init__(self, folder: Path, most_seconds: int = 0) -> None:
        """With `most_seconds`, a process that keeps the GPU to itself for longer is killed."""
        self._most_seconds = most_seconds
        self._lock, self._state = os.open(folder / "gpu", os.O_CREAT), fcntl.LOCK_UN
        self._host = folder / "host"
        # A kernel for new sizes, and coordinate descent, compile in the middle of a call.
        CachingAutotuner.precompile = self._aside()(CachingAutotuner.precompile)
        CachingAutotuner._precompile_config = self._aside()(CachingAutotuner._precompile_config)
        benchmarker.benchmark_gpu = self._tuning_milliseconds

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._as(fcntl.LOCK_EX)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """For work whose time does not matter. It still waits for whoever is alone."""
        return self._as(fcntl.LOCK_SH)

    @contextlib.contextmanager
    def on_the_host(self, alone: bool = False) -> Iterator[None]:
        """Take it before the GPU, or two processes could wait for each other."""
        with self._host.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield

    def forget_compilations(self) -> None:
        """Resets Dynamo, which also drops its callbacks."""
        torch.compiler.reset()
        compiling = contextlib.ExitStack()
        torch._dynamo.on_compile_start(lambda _: compiling.enter_context(self._aside()))
        torch._dynamo.on_compile_end(lambda _: compiling.close())

    def _aside(self) -> Any:
        return self._as(fcntl.LOCK_UN)

    def _tuning_milliseconds(self, call: Callable[[], Any], **_: Any) -> float:
        """Stock's own timer counts the host's launch time, so busy cores would mislead it."""
        with self.alone():
            return device_microseconds(call, runs=5, lead_ms=0.5) / 1e3

    @contextlib.contextmanager
    def _as(self, state: int) -> Iterator[None]:
        before = self._state
        self._become(state)
        try:
            yield
        finally:
            self._become(before)

    def _become(self, state: int) -> None:
        if state == self._state:
            return
        if self._state != fcntl.LOCK_UN and torch.cuda.is_initialized():
            # A kernel's fault is raised again by the next use of the device, and reported there.
            with contextlib.suppress(RuntimeError):
                torch.cuda.synchronize()
        fcntl.flock(self._lock, state)
        self._state = state
        if self._most_seconds:  # No exception could interrupt the wait for a kernel.
            signal.alarm(self._most_seconds if state == fcntl.LOCK_EX else 0)
