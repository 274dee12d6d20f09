"""Times the plugin on a GPU beside eager, stock Inductor and a copy; prints a Markdown table."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cases import OPERATORS, PLAIN, Case
from torch import Tensor

from inductor_addplug.timing import device_microseconds

MODES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda fn: fn,
    "stock": torch.compile,
    "addplug": lambda fn: torch.compile(fn, backend="addplug"),
}


def step(fn: Callable[..., Tensor], args: tuple[Tensor, ...], seed: Tensor) -> list[Tensor]:
    """The tensors that one call reads or writes, beyond its arguments."""
    result = fn(*args)
    if not result.requires_grad:
        return [result]
    # Backward reads the seed, the result and one input again.
    return [result, seed, result, args[0], *torch.autograd.grad(result, args, seed)]


def relative_error(case: Case, run: Callable[..., Tensor]) -> float:
    fn, args = case
    exact = fn(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    return float((run(*args) - exact).norm() / exact.norm())


def measure(name: str, make: Callable[[], Case]) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        fn, args = case = make()
    row, seed = {}, torch.ones_like(args[0])
    torch.use_deterministic_algorithms(name.startswith("deterministic"))
    for mode in MODES if name in PLAIN else ["addplug"]:
        torch.compiler.reset()
        run = MODES[mode](fn)
        row[mode] = device_microseconds(lambda run=run: step(run, args, seed))
        moved = sum(tensor.nbytes for tensor in [*args, *step(run, args, seed)])
        if name in PLAIN and mode != "eager":
            row[f"{mode} error"] = relative_error(case, run)
    torch.use_deterministic_algorithms(False)
    source = torch.randn(moved // 8, device="cuda")
    target = torch.empty_like(source)
    return row | {"copy": device_microseconds(lambda: target.copy_(source))}


def table(rows: dict[str, dict[str, float]]) -> str:
    times, errors = ["copy", *MODES], ["stock error", "addplug error"]
    lines = [["Case", *(f"{mode}, µs" for mode in times), *errors], ["---"] + ["--:"] * 6]
    for name, row in rows.items():
        cells = [f"{row[column]:,.0f}" if column in row else "" for column in times]
        lines.append([name, *cells, *(f"{row[e]:.0e}" if e in row else "" for e in errors)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the cases' names")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need an NVIDIA GPU.")
    torch.utils.deterministic.fill_uninitialized_memory = False

    cases = {
        name: make for name, make in (PLAIN | OPERATORS).items() if re.search(options.only, name)
    }
    rows = {}
    for number, (name, make) in enumerate(cases.items(), 1):
        print(f"[{number}/{len(cases)}] {name}", file=sys.stderr)
        rows[name] = measure(name, make)
    card = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(f"{card}\n\n{table(rows)}")
    if options.json:
        options.json.write_text(json.dumps({"card": card, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
