"""Measures the times in `hardware/costs.py` on this card and host, beside those in use.

Each scatter is pinned to one strategy, and a term is the slope between two such runs.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from inductor_addplug.hardware.costs import Costs
from inductor_addplug.hardware.targets import SECTOR_BYTES
from inductor_addplug.hardware.timing import device_microseconds

FEW, MANY = 2**15, 2**21  # entries
FEW_LAUNCHES, MANY_LAUNCHES = 48, 96  # With fewer, a CUDA graph hides behind the call itself.
DEGREE = 16  # entries for each row
CACHED_ROWS, ROWS = 2**14, 2**18
WIDE, NARROW = 128, SECTOR_BYTES // 4
LAUNCHERS: dict[str, dict[str, Any]] = {
    "python": {},
    "cpp_wrapper": {"cpp_wrapper": True},
    "cuda_graphs": {"triton.cudagraphs": True},
}


def pinned(fn: Callable[..., Any], strategy: str, **options: Any) -> Callable[..., Any]:
    torch.compiler.reset()
    options["addplug._strategy"] = strategy
    return torch.compile(fn, backend="addplug", dynamic=False, options=options)


@cache
def scatters(
    strategy: str,
    count: int,
    rows: int,
    entries: int,
    width: int,
    gathers: bool = False,
    order: str = "any",
) -> float:
    """The device's microseconds for so many scatters by one index."""
    index, sources = torch.randint(rows, (2, entries))
    index = index.sort().values if order == "sorted" else index
    tables = [torch.randn(rows if gathers else entries, width) for _ in range(count)]

    def fn(tables: list[Tensor], index: Tensor, sources: Tensor) -> list[Tensor]:
        messages = [x[sources] if gathers else x for x in tables]
        return [x.new_zeros(rows, width).index_add(0, index, x) for x in messages]

    torch.use_deterministic_algorithms(order == "stable")
    time = device_microseconds(partial(pinned(fn, strategy), tables, index, sources))
    torch.use_deterministic_algorithms(False)
    return time


def sum_time(entries: int, width: int, gathers: bool = False, order: str = "any") -> float:
    """A second sum shares the sort of the first."""
    shape = entries // DEGREE, entries, width, gathers, order
    return scatters("Segments", 2, *shape) - scatters("Segments", 1, *shape)


def sort_terms(order: str) -> tuple[float, float]:
    """The time of a sort of nothing, and that of each entry."""
    few, many = (
        scatters("Segments", 1, entries // DEGREE, entries, NARROW, False, order)
        - sum_time(entries, NARROW, order=order)
        for entries in (FEW, MANY)
    )
    each = (many - few) / (MANY - FEW)
    return few - FEW * each, each


def atomic_terms(rows: int) -> tuple[float, float]:
    """The time of each entry, and of each of its sectors."""
    narrow, wide = (scatters("Atomics", 1, rows, MANY, w, True) / MANY for w in (NARROW, WIDE))
    sector = (wide - narrow) / (WIDE // NARROW - 1)
    return max(narrow - sector, 0), sector


def launch(options: dict[str, Any]) -> float:
    """The wall clock of one more tiny scatter in a graph."""

    def chain(count: int, x: Tensor, index: Tensor) -> Tensor:
        for _ in range(count):
            x = torch.zeros_like(x).index_add(0, index, x)
        return x

    def microseconds(count: int) -> float:
        compiled = pinned(partial(chain, count), "SingleLaunch", **options)
        args = torch.zeros(16, WIDE), torch.randperm(16)

        def calls() -> None:
            for _ in range(100):
                compiled(*args)
            torch.cuda.synchronize()

        calls()
        return statistics.median(timeit.repeat(calls, number=1, repeat=7)) * 1e4

    return (microseconds(MANY_LAUNCHES) - microseconds(FEW_LAUNCHES)) / (
        MANY_LAUNCHES - FEW_LAUNCHES
    )


def launches() -> Iterator[tuple[str, float]]:
    for name, options in LAUNCHERS.items():
        with torch.no_grad():
            yield f"{name}_launch", launch(options)


def sums() -> Iterator[tuple[str, float]]:
    yield "byte", sum_time(MANY, WIDE) / (MANY * 4 * WIDE)
    yield "gathered_byte", sum_time(MANY, WIDE, gathers=True) / (MANY * 4 * WIDE)
    yield "segment_entry", sum_time(MANY, NARROW) / MANY
    # With so many entries to look through, a program takes one row.
    searching = scatters("SingleLaunch", 1, ROWS, Costs.single_launch_entries, NARROW)
    yield "single_launch_program", searching / ROWS


def atomics() -> Iterator[tuple[str, float]]:
    yield from zip(("atomic_entry", "cached_atomic_sector"), atomic_terms(CACHED_ROWS), strict=True)
    yield "atomic_sector", atomic_terms(ROWS)[1]


def sorts() -> Iterator[tuple[str, float]]:
    yield from zip(("sort_latency", "sort_entry"), sort_terms("any"), strict=True)
    yield "sorted_entry", sort_terms("sorted")[1]


def stable_sorts() -> Iterator[tuple[str, float]]:
    yield from zip(("radix_latency", "radix_entry"), sort_terms("stable"), strict=True)


PARTS = {part.__name__: part for part in (launches, sums, atomics, sorts, stable_sorts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().parts
    if not torch.cuda.is_available():
        raise SystemExit("The costs are those of an NVIDIA GPU, and torch sees none.")
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name():32}{'measured':>12}{'in use':>12}  (microseconds)")
    for part in parts:
        for name, time in PARTS[part]():
            print(f"{name:32}{time:12.3g}{getattr(Costs, name):12.3g}", flush=True)


if __name__ == "__main__":
    main()
