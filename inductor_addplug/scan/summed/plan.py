"""Whether to keep a scan's states in registers, and in which tiles. It is pure."""

from ...hardware.targets import WARP, Gpu
from ...hardware.tiles import Config, candidates, ceil_pow2
from ...settings import Settings
from ..problem import ScanProblem

WALK_DEPTH = 16  # A walk loads so many steps at once.
CHUNK_STEPS = 8  # A round trip holds so many steps in registers, and stores one state for them.
_MOST_SLOTS = 64  # The states of a lane that is summed lie in two warps at most.
_FEWEST_LANES = 16  # A round trip's sums across lanes shrink the states by this factor.


def walk_tiles(problem: ScanProblem, slots: int, gpu: Gpu, settings: Settings) -> list[Config]:
    # More states in a thread share their loads and sums, and fewer give more threads.
    tiles = [{"LANES": each * 2 * WARP // ceil_pow2(slots), "num_warps": 2} for each in (2, 4)]
    return _if_gainful(tiles, problem, slots, gpu, settings)


def round_trip_tiles(
    problem: ScanProblem, slots: int, gpu: Gpu, settings: Settings
) -> list[Config]:
    """One at most, since it takes seconds to compile. Each thread holds four states."""
    lanes = max(_FEWEST_LANES, 4 * WARP // ceil_pow2(slots))
    tile = {"LANES": lanes, "num_warps": lanes * ceil_pow2(slots) // (4 * WARP)}
    return _if_gainful([tile], problem, slots, gpu, settings)


def _if_gainful(
    tiles: list[Config], problem: ScanProblem, slots: int, gpu: Gpu, settings: Settings
) -> list[Config]:
    """There are none unless enough states lie side by side to keep the card busy, for long."""
    is_busy = problem.lanes >= gpu.costs.summed_states_per_sm * gpu.sm_count
    gains = is_busy and problem.length >= WALK_DEPTH and problem.innermost == slots
    if slots > _MOST_SLOTS or not (gains or settings.takes_all):
        return []
    tune = problem.elements >= gpu.costs.tuned_scan_elements and not settings.deterministic
    return candidates(tiles, tune)
