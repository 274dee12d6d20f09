"""Running the cases, and printing what a bug report needs."""

import functools
import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .. import report
from ..backend import addplug
from ..hardware.targets import Ascend, target_of
from ..settings import read_settings
from .cases import CASES, Case, Maker

_PACKAGES = ("inductor-addplug", "torch", "triton", "torch-npu", "triton-ascend")
_OPTIONS = {"addplug.force": True, "addplug.disable": ""}
# One rounding for half precision; room for the order of a long sum otherwise.
_TOLERANCE = {torch.float32: 5e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


class Failure(Exception):
    pass


def run(device: torch.device, only: str) -> bool:
    """Whether every check whose name holds `only` passed."""
    checks: dict[str, Callable[[], str]] = {
        f"{name}, {str(dtype).removeprefix('torch.')}": functools.partial(
            check, case, dtype, device
        )
        for name, case in CASES.items()
        for dtype in case.dtypes
    }
    # Elsewhere a bad index is an assertion, which would take the device with it.
    if isinstance(target_of(device), Ascend):
        checks["bad index"] = functools.partial(_check_bad_index, device)
    checks = {name: one for name, one in checks.items() if only in name}
    if not checks:
        raise SystemExit(f"no check has {only!r} in its name")

    print(_environment(device), end="\n\n")
    failed = []
    for number, (name, one) in enumerate(checks.items(), 1):
        print(f"[{number:3}/{len(checks)}] {name:36}", end="", flush=True)
        try:
            print("ok   ", one())
        except Exception as error:  # noqa: BLE001 (whatever it is, the report must show it)
            failed.append(name)
            print(f"FAIL  {type(error).__name__}: {' '.join(str(error).split())[:500]}")
    verdict = f"FAILED: {'; '.join(failed)}" if failed else "PASSED"
    print(f"\n{len(checks) - len(failed)} of {len(checks)} checks hold. {verdict}")
    return not failed


def _environment(device: torch.device) -> str:
    installed = {
        d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()
    }
    facts = {name: installed[name] for name in _PACKAGES if name in installed}
    facts["Python"] = f"{platform.python_version()} on {platform.machine()}"
    if device.type == "cpu":
        facts["device"] = "Triton's interpreter; nothing is timed"
    else:
        facts["device"] = torch.get_device_module(device).get_device_name()
    if device.type == "npu":
        facts["CANN"] = os.path.realpath(os.environ["ASCEND_HOME_PATH"])
    if target := read_settings({}).target:
        facts["ADDPLUG_TARGET"] = target
    return "\n".join(f"{name:18}{fact}" for name, fact in facts.items())


def check(case: Case, dtype: torch.dtype, device: torch.device) -> str:
    """The templates that ran, and on a device the time of a call beside eager's."""
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.use_deterministic_algorithms(case.deterministic)
    inputs = case.inputs(Maker(dtype, *((139, 37) if device.type == "cpu" else (8209, 301))))
    on_device = [tensor.to(device, copy=True) for tensor in inputs]
    compiled = torch.compile(case.run, backend=addplug, options=_OPTIONS, fullgraph=True)
    with report.collecting() as decided:
        got = tree_leaves(compiled(*on_device))
    templates = dict.fromkeys(site.template for site in decided.sites if site.template)
    if not templates:
        raise Failure(f"no kernel of ours ran: {[site.reason for site in decided.sites]}")
    if not case.is_ours:
        inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    compare([*got, *on_device], [*tree_leaves(case.run(*inputs)), *inputs])

    outcome = f"{', '.join(templates):34}"
    if device.type != "cpu":
        outcome += f"{_microseconds(compiled, on_device):8.0f} µs"
        outcome += "" if case.is_ours else f", eager {_eager_time(case, on_device)}"
    return outcome.rstrip()


def compare(results: Sequence[Tensor], references: Sequence[Tensor]) -> None:
    for number, (result, want) in enumerate(zip(results, references, strict=True)):
        got = result.cpu()
        if got.shape != want.shape:
            raise Failure(f"result {number} has shape {tuple(got.shape)}, not {tuple(want.shape)}")
        if got.is_floating_point():
            scale = want.double().abs()
            bound = _TOLERANCE[got.dtype] * (scale + scale.mean(-1, keepdim=True))
            is_right = (got.double() - want.double()).abs() <= bound
        else:
            is_right = got == want
        if not is_right.all():
            at = tuple((~is_right).nonzero()[0].tolist())
            raise Failure(
                f"result {number} has {int((~is_right).sum())} wrong values of {got.numel()}; "
                f"at {at} it is {got[at].item()}, not {want[at].item()}"
            )


def _check_bad_index(device: torch.device) -> str:
    torch.compiler.reset()
    torch.use_deterministic_algorithms(False)
    compiled = torch.compile(Tensor.index_add_, backend=addplug, options=_OPTIONS, fullgraph=True)
    room = torch.zeros(3, 8, device=device)
    try:
        compiled(room[1:2], 0, torch.tensor([1, -1], device=device), room.new_ones(2, 8))
    except IndexError:
        if room.any():
            raise Failure("it was written all the same") from None
        return "raises IndexError"
    raise Failure("it raised nothing")


def _eager_time(case: Case, inputs: Sequence[Tensor]) -> str:
    try:
        return f"{_microseconds(case.run, inputs):.0f} µs"
    except RuntimeError:  # the device's own library lacks this dtype
        return "cannot"


def _microseconds(call: Callable[..., Any], inputs: Sequence[Tensor]) -> float:
    """The median time from a call to its result, the host's share included."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call(*inputs)
        torch.get_device_module(inputs[0].device).synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)
