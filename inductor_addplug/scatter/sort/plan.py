"""The shape of each sort. Pure, like the plans of the scatters that ask for one."""

from dataclasses import dataclass

from ...hardware.targets import REGISTERS_PER_SM, WARP, Gpu
from ...hardware.tiles import Config, ceil_pow2, clamp, floor_pow2
from ..problem import ScatterProblem

_COUNTER_REPLICAS = 16, 64  # the range for a fixed number of rows
_COUNTING_TILE, _COUNTING_WARPS = 1024, 8
_WINDOW, _WINDOW_COUNTERS, _WINDOW_ENTRIES = 512, 4096, 2**14
_DIGIT_BITS = 5, 8  # With wider digits, a tile's keys would move one by one and not in runs.
# A radix sort of few entries waits on its slowest warp, so there each warp takes less.
_SHORT_TILE, _LONG_TILE = 256, 1024
_RADIX_WINDOW = 128


@dataclass(frozen=True)
class CountingSort:
    """The fastest. Within a row, entries stand as the race for its counter left them."""

    tile: Config
    programs: int
    registers: int
    replicas: int  # copies of the counters, which spread the requests for a popular row
    is_sorted: bool  # The graph shows that the entries are in order, so they only need counting.


@dataclass(frozen=True)
class RadixSort:
    """The entries of a row keep their order."""

    tile: Config
    programs: int
    registers: int
    touched_rows_only: bool = False  # No work then grows with the rows.


@dataclass(frozen=True)
class LongRadixSort:
    """The same, where each step gains more from a grid of its own than its launch costs."""

    tile: Config  # of the last launch
    programs: int
    registers: int
    touched_rows_only: bool
    sweep: Config
    passes: int


SortPlan = CountingSort | RadixSort | LongRadixSort


def plan_sort(problem: ScatterProblem, gpu: Gpu, stable: bool) -> SortPlan:
    if stable and not problem.is_sorted:
        return plan_radix(problem, gpu)
    most = gpu.costs.replicas_of_growing_rows
    if problem.fixed_output:
        most = clamp(gpu.costs.sort_counters // problem.rows, *_COUNTER_REPLICAS)
    wanted = min(problem.useful_replicas(gpu), problem.entries // _COUNTING_TILE, most)
    replicas = 1 if problem.is_sorted else floor_pow2(wanted)
    launch = _wide_launch(problem, gpu, min(_WINDOW, _WINDOW_COUNTERS // replicas))
    return CountingSort(*launch, replicas, problem.is_sorted)


def plan_radix(problem: ScatterProblem, gpu: Gpu, touched_rows_only: bool = False) -> SortPlan:
    bits, (narrowest, widest) = max((problem.rows - 1).bit_length(), 1), _DIGIT_BITS
    passes = -(-bits // widest)
    digit_bits = max(-(-bits // passes), narrowest) if problem.fixed_output else widest
    is_long = problem.entries >= gpu.costs.long_radix_sort_entries
    keys = _LONG_TILE if is_long else _SHORT_TILE
    digits = {"DIGITS": 2**digit_bits, "DIGIT_BITS": digit_bits}
    sweep = {**_with_bits("TILE", keys), **digits, "PART": min(keys, 512), "num_warps": 1}
    if is_long and problem.fixed_output:  # Only one launch can follow rows that grow.
        return LongRadixSort(*_wide_launch(problem, gpu, _WINDOW), touched_rows_only, sweep, passes)
    tile = {**sweep, **_with_bits("WINDOW", _RADIX_WINDOW), "CHUNK": 256}
    return RadixSort(tile, *_residency(gpu, gpu.costs.radix_programs_per_sm, 1), touched_rows_only)


def _wide_launch(problem: ScatterProblem, gpu: Gpu, window: int) -> tuple[Config, int, int]:
    tile = {"TILE": _COUNTING_TILE, **_window(problem, window), "CHUNK": 512}
    residency = _residency(gpu, gpu.costs.counting_programs_per_sm, _COUNTING_WARPS)
    return tile | {"num_warps": _COUNTING_WARPS}, *residency


def _residency(gpu: Gpu, programs_per_sm: int, warps: int) -> tuple[int, int]:
    """The programs, and the registers of a thread with which the card holds them all at once."""
    registers = REGISTERS_PER_SM // (programs_per_sm * warps * WARP) // 8 * 8
    return gpu.sm_count * programs_per_sm, min(registers, 248)


def _window(problem: ScatterProblem, most: int) -> Config:
    """One program lists the pieces of a window's hubs, so long rows get narrow windows."""
    rows = ceil_pow2(min(problem.rows * _WINDOW_ENTRIES // problem.entries, problem.rows))
    return _with_bits("WINDOW", clamp(rows, WARP, most))


def _with_bits(name: str, size: int) -> Config:
    return {name: size, f"{name}_BITS": size.bit_length() - 1}
