"""Hands cells to worker processes, and replaces one that dies or loses its GPU."""

import multiprocessing
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from catalogue import ROWS
from table import WALL

Cell = tuple[str, str]  # a row's name and a mode

ENVIRONMENT = {
    "ADDPLUG": "0",  # or stock would not be stock
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # deterministic algorithms ask for it
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def measured(
    cells: Sequence[Cell], workers: int, tiny: bool
) -> Iterator[tuple[Cell, dict[str, Any]]]:
    """Each cell with its figures, as they come.

    The wall clock comes last, when the caches are full, in new processes that have not profiled.
    """
    os.environ.update(ENVIRONMENT)
    yield from _shared_out([cell for cell in cells if cell[1] != WALL], workers, tiny)
    yield from _shared_out([cell for cell in cells if cell[1] == WALL], workers, tiny)


def _shared_out(
    cells: Iterable[Cell], workers: int, tiny: bool
) -> Iterator[tuple[Cell, dict[str, Any]]]:
    waiting = deque(_jobs(cells))
    idle: list[Connection] = []
    busy: dict[Connection, list[Cell]] = {}
    with tempfile.TemporaryDirectory(prefix="addplug-locks-") as locks:
        while waiting or busy:
            while waiting and len(busy) < workers:
                pipe = idle.pop() if idle else _start(Path(locks), tiny)
                busy[pipe] = waiting.popleft()
                pipe.send(busy[pipe][0])
            (pipe, *_) = wait(busy)
            (name, mode), *rest = busy.pop(pipe)
            try:
                figures, is_sound = pipe.recv()
            except (EOFError, ConnectionError):
                figures, is_sound = {f"{mode} failed": "the worker process died"}, False
            if rest:
                waiting.appendleft(rest)
            if is_sound and waiting:
                idle.append(pipe)
            else:
                pipe.close()
            yield (name, mode), figures


def _jobs(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Cells that share a compilation go to one worker, the row that they are tuned for first."""
    jobs: dict[Cell, list[Cell]] = {}
    for name, mode in sorted(cells, key=lambda cell: ROWS[cell[0]].compiles_as is not None):
        jobs.setdefault((ROWS[name].compiles_as or name, mode), []).append((name, mode))
    return [jobs[program] for program in sorted(jobs, key=_lateness)]


def _lateness(cell: Cell) -> tuple[int, bool]:
    """The longest jobs start first. The rest of max-autotune is what a killed run can spare."""
    name, mode = cell
    stage = 1 if mode != "max-autotune" else 0 if name.endswith("training") else 2
    return stage, not ROWS[name].is_model


def _start(locks: Path, tiny: bool) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs, locks, tiny), daemon=True).start()
    theirs.close()
    return ours


def _serve(*args: Any) -> None:
    from worker import serve  # only workers need Inductor

    serve(*args)
