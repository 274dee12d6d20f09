"""The course of a comparison: results from one state, then times in turns, then profiles."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ..hardware.targets import interpreting
from . import meters
from .compiling import Compilation
from .records import Comparison, Cost, Side
from .results import Results, differences, results_of
from .snapshot import Snapshot
from .steps import Arguments, Step

# CUDA graphs warm up in one call and record in the next.
_QUIET_CALLS, _MOST_WARM_UPS = 3, 8


def contest(
    compilations: Mapping[str, Compilation], fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Comparison:
    arguments = Arguments(args, kwargs)
    snapshot = Snapshot(fn, arguments.given)
    steps: dict[str, Step] = {}
    results: dict[str, Results] = {}
    sides = dict.fromkeys(compilations, Side())
    try:
        for name, compilation in compilations.items():
            step = Step(compilation.run, arguments)
            try:
                with compilation.in_use():
                    step.compile(snapshot)
                    snapshot.restore()
                    results[name], steps[name] = results_of(step, snapshot), step
            except RuntimeError as error:  # Failures to compile and to allocate are among these.
                if any(side.error for side in sides.values()):
                    raise
                sides[name] = Side(error=_summary(error))
            snapshot.restore()
        apart = {}
        if len(results) == len(compilations):
            apart = differences(results["stock"], results["addplug"], snapshot.tensors)
        graphs = max(compilations[name].graphs for name in steps)
        notes = [] if graphs else ["Dynamo compiled nothing, so both backends ran eager."]
        if len(results) == len(compilations) and not apart:
            notes.append("It returns no number and changes no tensor, so nothing was compared.")
        devices = snapshot.devices.union(*(step.devices for step in steps.values()))
        if obstacle := _why_not_timed(devices):
            notes.append(obstacle)
        else:
            with torch.cuda.device(next((d for d in devices if d.type == "cuda"), -1)):
                if all(_settles(compilations[name], step) for name, step in steps.items()):
                    sides |= _timed(compilations, steps)
                else:
                    notes.append(
                        "It compiles again at nearly every call, so it was not timed. "
                        "TORCH_LOGS=recompiles tells why."
                    )
    finally:
        snapshot.restore()
    has_backward = any(step.has_backward for step in steps.values())
    launcher = compilations["addplug"].launcher
    return Comparison(
        sides["stock"], sides["addplug"], apart, has_backward, launcher, graphs, tuple(notes)
    )


def _summary(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


def _why_not_timed(devices: set[torch.device]) -> str | None:
    gpus = sum(device.type == "cuda" for device in devices)
    if interpreting():
        return "No GPU is in use: the kernels ran in Triton's interpreter, so nothing was timed."
    if gpus > 1:
        return "The tensors are on several GPUs, so nothing was timed."
    if gpus:
        return None
    note = "No tensor is on a GPU, so nothing was timed."
    if all(device.type == "cpu" for device in devices):
        note += " On a CPU the plugin runs stock's code, unless TRITON_INTERPRET=1 is set."
    return note


def _settles(compilation: Compilation, step: Step) -> bool:
    """Warms up. A cache that the first call fills can make the second compile again."""
    counts = [compilation.graphs]
    with compilation.in_use():
        for _ in range(_MOST_WARM_UPS):
            step.whole()
            counts.append(compilation.graphs)
            if counts.count(counts[-1]) > _QUIET_CALLS:
                return True
    return False


def _timed(compilations: Mapping[str, Compilation], steps: Mapping[str, Step]) -> dict[str, Side]:
    def block(name: str, call: meters.Call, count: int) -> float:
        with compilations[name].in_use():
            return meters.seconds(call, count)

    def cost(name: str, call: meters.Call) -> Cost:
        with compilations[name].in_use():
            events = meters.device_events(call)
            # A CUDA graph replays in memory that it has set aside, where no peak shows.
            is_replayed = compilations[name].launcher == "cuda_graphs"
            peak = None if is_replayed else meters.peak_mib(call)
        return Cost(walls[name, call], sum(e.device_time for e in events), len(events), peak)

    phases = {
        name: (step.forward, step.whole if step.has_backward else step.forward)
        for name, step in steps.items()
    }
    blocks = {(name, f): partial(block, name, f) for name, calls in phases.items() for f in calls}
    walls = meters.wall_microseconds(blocks)
    meters.start_profiler()
    costs = {key: cost(*key) for key in blocks}
    return {name: Side(costs[name, one], costs[name, both]) for name, (one, both) in phases.items()}
