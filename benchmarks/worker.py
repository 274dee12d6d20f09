"""A process that measures the cells that it is sent."""

import contextlib
import gc
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx  # slow, so better loaded before the first turn
from catalogue import ROWS, Row
from devices import Gpu, Interpreter
from inputs import Inputs
from measure import Device, compiled_steps, measure, wall_clock
from table import WALL
from turns import Turns

from inductor_addplug.hardware.targets import interpreting

Figures = dict[str, Any]

# These load cuBLAS, cuSPARSE, the profiler and most of ATen's kernels that are needed later.
_WARM_UP = [("GAT, training", "eager"), ("graph, width 128", "cusparse")]


def serve(pipe: Connection, locks: Path, tiny: bool) -> None:
    """Answers each cell with its figures, and whether this process can take another."""
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)|Dynamo detected a call to a `funct")
    torch.set_float32_matmul_precision("high")
    torch.utils.deterministic.fill_uninitialized_memory = False
    device, turns, program = Interpreter() if interpreting() else Gpu(), Turns(locks), None
    make = Inputs(tiny)

    with contextlib.suppress(EOFError, ConnectionError):  # the run has ended
        while True:
            name, mode = pipe.recv()
            with turns.on_the_host():
                if program is None:
                    _warm_up(mode, device, turns)
                if program != (program := (ROWS[name].compiles_as or name, mode)):
                    turns.forget_compilations()
                gc.collect()
            if mode == WALL:
                figures = _attempt(mode, _by_the_wall_clock, ROWS[name], make, device, turns)
                is_sound = device.recover()
            else:
                with turns.alone():
                    figures = _attempt(mode, measure, ROWS[name], mode, make, device)
                    is_sound = device.recover()
            pipe.send((figures, is_sound))


def _warm_up(first_mode: str, device: Device, turns: Turns) -> None:
    if first_mode != WALL:  # The profiler can leave later launches slower.
        with turns.together():
            for name, mode in _WARM_UP:
                _attempt(mode, measure, ROWS[name], mode, Inputs(tiny=True), device)
    gc.freeze()  # so that a collection during a turn is short


def _by_the_wall_clock(row: Row, make: Inputs, device: Device, turns: Turns) -> Figures:
    with turns.on_the_host(), turns.alone():
        steps = compiled_steps(row, make, device)
        device.recover()
    with turns.on_the_host(alone=True), turns.alone():
        return wall_clock(steps)


def _attempt(mode: str, cell: Callable[..., Figures], *args: Any) -> Figures:
    try:
        return cell(*args)
    except Exception as failure:  # noqa: BLE001 (it is shown in the cell)
        return {f"{mode} failed": f"{type(failure).__name__}: {failure}"[:500]}
