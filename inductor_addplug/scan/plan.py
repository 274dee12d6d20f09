"""How to run a scan. Pure: no tensor and no compiler is touched."""

from collections.abc import Callable
from dataclasses import dataclass

from ..hardware.targets import SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import Config, candidates, ceil_pow2, clamp, floor_pow2
from ..report import Refusal
from ..settings import Settings
from .problem import ScanProblem

_SMALL_ELEMENTS, _SHORT_LENGTH = 2**16, 128
_TUNED_ELEMENTS = 2**20
CHUNK_UNIT = 1024  # a chunk is a multiple of this many steps, and so of every tile
_MOST_CHUNKS = 512
_WINDOW = 128  # tiles that look back to the same prefix; 128 beat 32 and 512 on an H200


@dataclass(frozen=True)
class ScanPlan:
    template: str
    reason: str
    tiles: Callable[[int], list[Config]]  # given the bytes loaded for each element
    # In the column templates, the consecutive steps that one thread scans on its own.
    # In the row templates, those that it loads at once.
    depth: int = 1
    packed: bool = True  # a tile's lanes may span several values of `outer`
    chunks: int = 1  # pieces of each lane that programs walk side by side


def plan_scan(problem: ScanProblem, target: Gpu, settings: Settings) -> ScanPlan | Refusal:
    along_rows = problem.inner == 1 or (problem.reads_along and not problem.reads_across)
    # Lanes that fill no sector are better scanned one by one, while they stay in the cache.
    is_narrow = problem.lanes * problem.itemsize < SECTOR_BYTES
    along_rows |= is_narrow and 2**13 < problem.length <= 2**17
    must_repeat = target.deterministic and problem.order_sensitive
    if not (settings.force or must_repeat) and (refusal := _refusal(problem, target, along_rows)):
        return refusal
    # The tile decides how the sum is grouped, so where bits must repeat it is not left to a race.
    tune = problem.lanes * problem.length >= _TUNED_ELEMENTS and not must_repeat
    return (_plan_rows if along_rows else _plan_columns)(problem, target, tune)


def _refusal(problem: ScanProblem, target: Gpu, along_rows: bool) -> Refusal | None:
    is_short = problem.length <= _SHORT_LENGTH
    if is_short and problem.lanes * problem.length < _SMALL_ELEMENTS:
        return Refusal("it is too small to gain")
    if along_rows:
        stock_copes = problem.length <= 8192 or problem.lanes >= 2 * target.sm_count
    else:
        stock_copes = is_short or problem.lanes >= 64 * target.sm_count
    if stock_copes and not along_rows and problem.inner * problem.itemsize < SECTOR_BYTES:
        return Refusal("its lanes are many, but too narrow to gain from vectors")
    if problem.beside_reduction and stock_copes:
        return Refusal("stock runs it in one kernel with a reduction over the same axis")
    return None


def _plan_rows(problem: ScanProblem, target: Gpu, tune: bool) -> ScanPlan:
    vector = min(VECTOR_BYTES // problem.itemsize, 8)
    whole = max(ceil_pow2(problem.length), vector)
    most = floor_pow2(8192 // problem.words)  # 64 registers a thread, with four warps
    if problem.lanes < 2 * target.sm_count and problem.length > (
        4 * most if problem.inner == 1 else most
    ):
        if (
            problem.lanes * problem.length < target.sm_count * most
        ):  # too few tiles to fill the card
            most //= 4
        tiles = [
            {"LANES": 1, "STEPS": steps, "WINDOW": max(_WINDOW, warps * WARP), "num_warps": warps}
            for steps, warps in ((most, 4), (most // 2, 4), (most // 2, 2))
        ]
        reason = "few, long rows"
        return ScanPlan("lookback", reason, lambda _: candidates(tiles, tune), vector)

    # Where the input or the output runs across the lanes, a tile must be wide both ways.
    fewest_lanes = 32 if problem.reads_across or problem.inner > 1 else 1

    def tile(elements: int, steps: int, warps: int, stages: int, loaded: int) -> Config:
        elements = min(elements, most * warps // 4)
        steps = clamp(min(steps, whole), vector, max(elements // fewest_lanes, vector))
        lanes = min(max(elements // steps, 1), ceil_pow2(problem.lanes))
        stages = _stages(stages, lanes * steps * loaded, -(-problem.length // steps), target)
        return {"LANES": lanes, "STEPS": steps, "STAGES": stages, "num_warps": warps}

    if whole <= 1024:
        exact = max(problem.length & -problem.length, WARP)  # leaves no slot of a tile unused
        shapes = [(512 * vector, whole, 4, 1), (256 * vector, whole, 4, 1), (1024, exact, 4, 1)]
    else:
        shapes = [(2048, 2048, 4, 1), (4096, 4096, 4, 1), (4096, 1024, 4, 3), (1024, 1024, 1, 1)]
    return ScanPlan(
        "row_walk",
        "it runs along memory",
        lambda loaded: candidates([tile(*shape, loaded) for shape in shapes], tune),
        depth=vector,
    )


def _plan_columns(problem: ScanProblem, target: Gpu, tune: bool) -> ScanPlan:
    itemsize = max(problem.itemsize, 2)
    vector = min(VECTOR_BYTES // itemsize, problem.inner & -problem.inner)
    packed = problem.inner * itemsize < 512 and problem.inner * itemsize % 128 != 0
    widest = ceil_pow2(problem.lanes if packed else problem.inner)
    lane_bytes = problem.lanes * itemsize
    is_plentiful = lane_bytes >= 2048 * target.sm_count
    deepest = min(16 if tune and (vector < 4 or is_plentiful) else 8, ceil_pow2(problem.length))
    depth = min(max(floor_pow2(96 // (problem.words * vector)), 2), deepest)

    # Rows of a tile in bytes, warps and stages: the best on an H200 for each supply of lanes.
    chunks, reason = 1, "its lanes lie side by side in memory"
    if lane_bytes < 32 * target.sm_count and problem.length >= 4 * CHUNK_UNIT:
        shapes, reason = [(128, 4, 3), (128, 4, 1), (128, 8, 1)], "few, long columns"
        wanted = 4 * target.sm_count // -(-lane_bytes // 128)
        chunks = floor_pow2(
            min(wanted, _MOST_CHUNKS // problem.words, problem.length // CHUNK_UNIT)
        )
    elif lane_bytes < 96 * target.sm_count:
        shapes = [(64, 4, 4), (128, 4, 4), (64, 8, 1)]
    elif not is_plentiful:
        shapes = [(128, 4, 4), (128, 8, 3), (64, 4, 4)]
    else:
        shapes = [(512, 1, 1), (128, 4, 1)]

    def tile(row_bytes: int, warps: int, stages: int, loaded: int) -> Config:
        cells = warps * WARP * vector  # one vector for each thread
        strips = max(cells // min(row_bytes // itemsize, widest), 1)
        strips = min(strips, ceil_pow2(-(-problem.length // depth)), CHUNK_UNIT // depth)
        lanes, steps = min(cells // strips, widest), strips * depth
        stages = _stages(stages, lanes * steps * loaded, -(-problem.length // steps), target)
        return {"LANES": lanes, "STRIPS": strips, "STAGES": stages, "num_warps": warps}

    def tiles(loaded: int) -> list[Config]:
        configs = [tile(*shape, loaded) for shape in shapes]
        if is_plentiful:  # with a lane for each thread, no state crosses threads
            configs.append({"LANES": min(128, widest), "STRIPS": 1, "STAGES": 1, "num_warps": 4})
        return candidates(configs, tune)

    return ScanPlan("column_walk", reason, tiles, depth, packed, chunks)


def _stages(wanted: int, tile_bytes: int, rounds: int, target: Gpu) -> int:
    """Each stage past the first holds every load of a tile in shared memory."""
    affordable = 1 + target.shared_bytes // 2 // max(tile_bytes, 1)
    return min(wanted, rounds, affordable)
