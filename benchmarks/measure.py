"""One cell of the report: a row's time, launches, memory and error in one mode."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from cases import adjacency
from catalogue import Row
from devices import Gpu, Interpreter
from inputs import Case, Inputs
from table import WALL
from torch import Tensor, nn

from inductor_addplug.comparison import meters

Device = Gpu | Interpreter
Run = Callable[..., Tensor]

# What max-autotune turns on, less CUDA graphs and the search over matrix products.
_MAX_AUTOTUNE = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}
_MODEL_LEAD_MS = 30  # enough to launch a training step while the other workers compile


def _compiled(case: Case, **settings: Any) -> Run:
    return torch.compile(case.fn, fullgraph=True, dynamic=case.dynamic, **settings)


def _unfused(case: Case) -> Run:
    run = torch.compile(case.fn, backend="addplug", dynamic=False)
    return partial(run, seam=torch._dynamo.graph_break)


def _with_ready_matrix(case: Case) -> Run:
    matrix = adjacency(*case.args)
    return lambda x, *edges: (matrix @ x).relu_()


_RUNS: dict[str, Callable[[Case], Run]] = {
    "eager": lambda case: case.fn,
    "stock": _compiled,
    "max-autotune": partial(_compiled, options=_MAX_AUTOTUNE),
    "addplug": partial(_compiled, backend="addplug"),
    "unfused": _unfused,
    "cusparse": _with_ready_matrix,
    "cusparse+build": lambda case: lambda x, *edges: (adjacency(x, *edges) @ x).relu_(),
}


def measure(row: Row, mode: str, make: Inputs, device: Device) -> dict[str, Any]:
    """The figures by their keys in the report."""
    if mode == "copy":
        return {mode: _copy_microseconds(row, make, device)}
    case = _made(row, make, device)
    call, seed = _step_in(mode, case)
    got = call()
    repeats = all(map(torch.equal, got, call()))
    time = device.microseconds(call, **({"lead_ms": _MODEL_LEAD_MS} if row.is_model else {}))
    launches = device.launches(call)
    figures = {
        "launches": len(launches),
        "our kernels": [name for name in launches if "addplug" in name],
        "peak MiB": device.peak_mib(call),
        "repeats": repeats,
    }
    torch.use_deterministic_algorithms(False)
    figures |= _errors(case, got, seed)
    return {mode: time} | {f"{mode} {key}": value for key, value in figures.items()}


def compiled_steps(row: Row, make: Inputs, device: Device) -> dict[str, meters.Call]:
    """Stock's step and the plugin's, on one model. Neither has anything left to compile."""
    case = _made(row, make, device)
    steps = {mode: _step_in(mode, case)[0] for mode in ("stock", "addplug")}
    for step in steps.values():
        step()
    return steps


def wall_clock(steps: dict[str, meters.Call]) -> dict[str, Any]:
    for step in steps.values():
        step()  # It takes back the memory that it gave up while it waited.
    blocks = {mode: partial(meters.seconds, step) for mode, step in steps.items()}
    return {WALL: meters.wall_microseconds(blocks)}


def _made(row: Row, make: Inputs, device: Device) -> Case:
    torch.use_deterministic_algorithms(False)
    torch.manual_seed(0)
    with torch.device(device.name):
        case = row.make(make)
    torch.use_deterministic_algorithms(row.deterministic)
    return case


def _step_in(mode: str, case: Case) -> tuple[meters.Call, Tensor | None]:
    """The step, and the seed of its backward."""
    run, leaves = _RUNS[mode](case), _leaves(case)
    seed = torch.randn_like(run(*case.args)) if leaves else None
    return partial(_step, run, case.args, leaves, seed), seed


def _leaves(case: Case) -> list[Tensor]:
    weights = case.fn.parameters() if isinstance(case.fn, nn.Module) else ()
    return [tensor for tensor in (*case.args, *weights) if tensor.requires_grad]


def _step(
    run: Run, args: Sequence[Tensor], leaves: list[Tensor], seed: Tensor | None
) -> list[Tensor]:
    """The result, then any gradients."""
    result = run(*args)
    return [result.detach(), *(torch.autograd.grad(result, leaves, seed) if leaves else ())]


def _errors(case: Case, got: list[Tensor], seed: Tensor | None) -> dict[str, float]:
    fn = case.reference or case.fn
    exact = Case(
        copy.deepcopy(fn).double() if isinstance(fn, nn.Module) else fn,
        tuple(arg.double() if arg.is_floating_point() else arg for arg in case.args),
    )
    want = _step(exact.fn, exact.args, _leaves(exact), None if seed is None else seed.double())
    if case.any_order:
        got, want = [got[0].sort().values], [want[0].sort().values]
    errors = {"error": _distance(got[:1], want[:1])}
    return errors if seed is None else errors | {"gradient error": _distance(got[1:], want[1:])}


def _distance(got: list[Tensor], want: list[Tensor]) -> float:
    """The relative error in norm, of all the tensors as one vector."""
    norms = [((a - b.double()).norm(), b.double().norm()) for a, b in zip(got, want, strict=True)]
    wrong, whole = (torch.stack(column).norm() for column in zip(*norms, strict=True))
    return float(wrong / whole)


def _copy_microseconds(row: Row, make: Inputs, device: Device) -> float:
    """The time of a copy that reads and writes as many bytes as the case must."""
    torch.use_deterministic_algorithms(False)
    with torch.device("meta"):
        case = row.make(make)
    result, leaves = case.fn(*case.args), _leaves(case)
    # Backward reads a seed, the result and one input, and writes the gradients.
    backward = [result, result, case.args[0], *leaves] if leaves else []
    moved = sum(tensor.nbytes for tensor in [*case.args, result, *backward])
    source = torch.randn(moved // 8, device=device.name)
    return device.microseconds(partial(torch.empty_like(source).copy_, source))
