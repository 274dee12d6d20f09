"""`python -m inductor_addplug`: compiles a small model, checks it, and shows what was fused."""

import argparse
import functools
import os
import sys

import torch
from torch import Tensor

import inductor_addplug

from .hardware.targets import interpreting
from .hardware.timing import device_microseconds
from .versions import require_triton, unsupported_reason

_TOLERANCE = 1e-5


def model(x: Tensor, offset: Tensor, edges: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """An add, a scatter and a scan, in plain PyTorch."""
    h = torch.tanh(x + offset)
    source, destination = edges
    gathered = torch.zeros_like(h).index_add(0, destination, h[source] * weight[:, None]).relu()
    return (gathered * 0.5).cumsum(0), h


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m inductor_addplug", description=__doc__)
    check = parser.add_subparsers(dest="command").add_parser(
        "check", help="run every kernel and dtype against the CPU, and time it beside eager"
    )
    check.add_argument("--device", choices=("npu", "cuda", "cpu"), help="default: the first found")
    check.add_argument("--only", default="", metavar="TEXT", help="run the lines that hold TEXT")
    given = parser.parse_args()
    if problem := unsupported_reason():
        sys.exit(problem)
    if given.command is None:
        _interpret_unless(torch.cuda.is_available())
        return demo()

    present = [
        kind
        for kind in ("npu", "cuda")
        if hasattr(torch, kind) and getattr(torch, kind).is_available()
    ]
    device = given.device or [*present, "cpu"][0]
    _interpret_unless(device != "cpu")
    from . import npu_backend
    from .selfcheck import running

    if device == "npu" and (problem := npu_backend.unsupported_reason()):
        sys.exit(problem)
    if device not in (*present, "cpu"):
        sys.exit(f"torch finds no {device} device")
    return 0 if running.run(torch.device(device), given.only) else 1


def _interpret_unless(has_device: bool) -> None:
    if not has_device:
        require_triton()
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported


def demo() -> int:
    if interpreting():
        device, nodes, edges, options = "cpu", 48, 400, {"addplug.force": True}
        print("No GPU is in use: the kernels run in Triton's interpreter, and nothing is timed.\n")
    else:
        device, nodes, edges, options = "cuda", 100_000, 1_500_000, {}
        print(f"{torch.cuda.get_device_name()}: {nodes:,} nodes, {edges:,} edges, 128 features\n")

    torch.manual_seed(0)
    with torch.device(device):
        features = torch.randn(nodes, 128), torch.randn(nodes, 1)
        args = (*features, torch.randint(nodes, (2, edges)), torch.rand(edges))
    print(inductor_addplug.explain(model, options=options)(*args))

    compiled = torch.compile(model, backend="addplug", options=options)
    exact = model(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    pairs = zip(compiled(*args), exact, strict=True)
    error = max(float((got - want).norm() / want.norm()) for got, want in pairs)
    is_right = error < _TOLERANCE
    print(f"\nRelative error against eager float64: {error:.1e} ({'ok' if is_right else 'WRONG'})")

    if device == "cuda":
        peers = {"eager": model, "stock Inductor": torch.compile(model), "addplug": compiled}
        for name, run in peers.items():
            print(f"{name:15}{device_microseconds(functools.partial(run, *args)):9.0f} µs")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
