"""Searches for large programs that are slower under the plugin than under stock, in device time.

`python benchmarks/cliffs.py 0 300` times those programs, and prints the worst. The status is 1 if
any is a cliff, or fails under the plugin.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from large_programs import Program, draw
from pool import ENVIRONMENT
from run import survey

from inductor_addplug.comparison.meters import seconds

_MOST_ELEMENTS, _MOST_TINY_ELEMENTS = 2**25, 2**10
# A cliff is slower than stock by both of these.
_RATIO, _MICROSECONDS = 0.8, 10
_LONG_MICROSECONDS = 50_000  # A call this slow is timed only once, since all others wait for it.
_MOST_SECONDS = 20  # A worker that keeps the GPU for longer is killed.


class Outcome(NamedTuple):
    """Each backend has its microseconds, or the text of its error."""

    seed: int
    program: Program
    stock: float | str
    addplug: float | str

    @property
    def ratio(self) -> float:
        if isinstance(self.addplug, str):
            return 0
        return float("inf") if isinstance(self.stock, str) else self.stock / self.addplug

    @property
    def is_cliff(self) -> bool:
        if isinstance(self.addplug, str) or isinstance(self.stock, str):
            return isinstance(self.addplug, str)
        return self.ratio < _RATIO and self.addplug - self.stock > _MICROSECONDS

    def __str__(self) -> str:
        stock, ours = (t if isinstance(t, str) else f"{t:,.0f} µs" for t in self[2:])
        title = "CLIFF" if self.is_cliff else "program"
        return f"{title} {self.seed}: stock {stock}, addplug {ours}\n    {self.program}"


@cache
def _workplace(locks: Path) -> tuple[Any, Any]:
    # Only the workers need Inductor.
    from devices import Gpu, Interpreter
    from turns import Turns

    from inductor_addplug.hardware.targets import interpreting

    torch.utils.deterministic.fill_uninitialized_memory = False
    return Interpreter() if interpreting() else Gpu(), Turns(locks, _MOST_SECONDS)


def timed(seed: int, program: Program, backend: str, locks: Path) -> float | str:
    device, turns = _workplace(locks)
    turns.forget_compilations()
    run = torch.compile(program.function(), backend=backend, dynamic=bool(program.first_sizes))
    with turns.alone():
        try:
            for sizes in filter(None, (program.first_sizes, program.sizes)):
                torch.use_deterministic_algorithms(False)
                torch.manual_seed(seed)
                with torch.device(device.name):
                    call = partial(run, *program.arguments(sizes))
                torch.use_deterministic_algorithms(program.deterministic)
                call()
            once = 1e6 * seconds(call, 1)
            return once if once > _LONG_MICROSECONDS else device.microseconds(call)
        except RuntimeError as error:  # Failures to compile and to launch are among these.
            return f"failed ({type(error).__name__}: {str(error).splitlines()[0]})"
        finally:
            call = None
            device.recover()


class Workers:
    """Each has a pool of its own, so that one's death fails only the call that it was making."""

    def __init__(self, count: int) -> None:
        self._idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        for _ in range(count):
            self._idle.put(self._started())

    def call(self, function: Callable[..., float | str], *args: Any) -> float | str:
        worker = self._idle.get()
        try:
            return worker.submit(function, *args).result()
        except BrokenProcessPool:
            worker = self._started()
            return f"failed (it died, or kept the GPU for {_MOST_SECONDS} s)"
        finally:
            self._idle.put(worker)

    @staticmethod
    def _started() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compared(seed: int, most_elements: int, workers: Workers, locks: Path) -> Outcome:
    program = draw(seed, most_elements)
    times = (workers.call(timed, seed, program, one, locks) for one in ("inductor", "addplug"))
    return Outcome(seed, program, *times)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--worst", type=int, default=10, help="how many to print beside the cliffs")
    parser.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes; needs no GPU")
    options = parser.parse_args()
    card, room = survey(options.tiny)
    os.environ.update(ENVIRONMENT)
    outcomes = []
    with (
        tempfile.TemporaryDirectory(prefix="addplug-locks-") as locks,
        ThreadPoolExecutor(room) as pool,
    ):
        most = _MOST_TINY_ELEMENTS if options.tiny else _MOST_ELEMENTS
        one = partial(compared, most_elements=most, workers=Workers(room), locks=Path(locks))
        pending = [pool.submit(one, seed) for seed in range(options.first, options.end)]
        for outcome in (done.result() for done in as_completed(pending)):
            print(outcome, file=sys.stderr, flush=True)  # A run that is cut short keeps these.
            outcomes.append(outcome)
    outcomes.sort(key=lambda outcome: (not outcome.is_cliff, outcome.ratio))
    cliffs = sum(outcome.is_cliff for outcome in outcomes)
    print(f"{card}: {cliffs} cliffs in {len(outcomes)} programs. The worst come first.")
    print(*outcomes[: cliffs + options.worst], sep="\n")
    return cliffs > 0


if __name__ == "__main__":
    sys.exit(main())
