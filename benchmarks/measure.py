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
from torch import Tensor, nn

Device = Gpu | Interpreter
Run = Callable[..., Tensor]

# What max-autotune turns on, less CUDA graphs and the search over matrix products.
_MAX_AUTOTUNE = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}
_MODEL_LEAD_MS = 30  # enough to launch a training step while the other workers compile


def _compiled(case: Case, **settings: Any) -> Run:
    return torch.compile(case.fn, fullgraph=True, dynamic=False, **settings)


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
    torch.use_deterministic_algorithms(False)
    torch.manual_seed(0)
    if mode == "copy":
        return {mode: _copy_microseconds(row, make, device)}
    with torch.device(device.name):
        case = row.make(make)

    torch.use_deterministic_algorithms(row.deterministic)
    run, leaves = _RUNS[mode](case), _leaves(case)
    seed = torch.randn_like(run(*case.args)) if leaves else None
    call = partial(_step, run, case.args, leaves, seed)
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
    with torch.device("meta"):
        case = row.make(make)
    result, leaves = case.fn(*case.args), _leaves(case)
    # Backward reads a seed, the result and one input, and writes the gradients.
    backward = [result, result, case.args[0], *leaves] if leaves else []
    moved = sum(tensor.nbytes for tensor in [*case.args, result, *backward])
    source = torch.randn(moved // 8, device=device.name)
    return device.microseconds(partial(torch.empty_like(source).copy_, source))
