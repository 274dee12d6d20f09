"""The shape of each sort. Pure, like the plans of the scatters that ask for one."""

from dataclasses import dataclass

from ...hardware.targets import Gpu
from ...hardware.tiles import clamp, floor_pow2
from ..plan import useful_replicas
from ..problem import ScatterProblem

_COUNTER_REPLICAS = 16, 64  # the range for a fixed number of rows
_DIGIT_BITS = 5, 8  # With wider digits, a tile's keys would move one by one and not in runs.
_ROW_GROWTH = 4  # A radix sort of dynamic rows leaves room for so many times as many.
# A sort of few entries waits on its slowest warp, so there each warp takes less.
_SHORT_TILE, _LONG_TILE = 256, 1024


@dataclass(frozen=True)
class RadixPlan:
    passes: int
    digit_bits: int
    tile: int

    @property
    def reach(self) -> int:
        """The most rows that it tells apart."""
        return int(2 ** (self.passes * self.digit_bits))


def counter_replicas(problem: ScatterProblem, gpu: Gpu) -> int:
    """Copies of the counting sort's counters, which spread the requests for a popular row."""
    most = gpu.costs.replicas_of_growing_rows
    if problem.fixed_output:
        most = clamp(gpu.costs.sort_counters // problem.rows, *_COUNTER_REPLICAS)
    return floor_pow2(min(useful_replicas(problem, gpu), most))


def plan_radix(problem: ScatterProblem, gpu: Gpu) -> RadixPlan:
    rows = problem.rows if problem.fixed_output else _ROW_GROWTH * problem.rows
    bits, (narrowest, widest) = max((rows - 1).bit_length(), 1), _DIGIT_BITS
    passes = -(-bits // widest)
    digit_bits = max(-(-bits // passes), narrowest) if problem.fixed_output else widest
    is_long = problem.entries >= gpu.costs.long_radix_sort_entries
    return RadixPlan(passes, digit_bits, _LONG_TILE if is_long else _SHORT_TILE)
