"""A process that measures the cells that it is sent."""

import contextlib
import gc
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch._inductor.compile_fx  # slow, so better loaded before the first turn
from catalogue import ROWS
from devices import Gpu, Interpreter
from inputs import Inputs
from measure import Device, measure
from turns import Turns

from inductor_addplug.hardware.targets import interpreting

# These load cuBLAS, cuSPARSE, the profiler and most of ATen's kernels that are needed later.
_WARM_UP = [("GAT, training", "eager"), ("graph, width 128", "cusparse")]


def serve(pipe: Connection, lock_path: str, tiny: bool) -> None:
    """Answers each cell with its figures, and whether this process can take another."""
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)|.*Profiler clears events")
    torch.set_float32_matmul_precision("high")
    torch.utils.deterministic.fill_uninitialized_memory = False
    device, turns, program = Interpreter() if interpreting() else Gpu(), Turns(lock_path), None
    with turns.together():
        for name, mode in _WARM_UP:
            _attempt(name, mode, Inputs(tiny=True), device)
    gc.freeze()  # so that a collection during a turn is short

    with contextlib.suppress(EOFError, ConnectionError):  # the run has ended
        while True:
            name, mode = pipe.recv()
            if program != (program := (ROWS[name].compiles_as or name, mode)):
                turns.forget_compilations()
            gc.collect()
            with turns.alone():
                figures = _attempt(name, mode, Inputs(tiny), device)
                is_sound = device.recover()
            pipe.send((figures, is_sound))


def _attempt(name: str, mode: str, make: Inputs, device: Device) -> dict[str, Any]:
    try:
        return measure(ROWS[name], mode, make, device)
    except Exception as failure:  # noqa: BLE001 (it is shown in the cell)
        return {f"{mode} failed": f"{type(failure).__name__}: {failure}"[:500]}
