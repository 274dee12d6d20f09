"""How to run a scan. Pure: no tensor and no compiler is touched."""

from collections.abc import Callable
from dataclasses import dataclass

from ..hardware.targets import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import Config, candidates, ceil_pow2, clamp, floor_pow2
from ..report import Refusal
from ..settings import Settings
from .problem import ScanProblem

CHUNK_UNIT = 1024  # A chunk is a multiple of this many steps, and so of every tile.
_MOST_CHUNKS = 512
_WINDOW = 128  # So many tiles look back to the same prefix. It beat 32 and 512 on an H200.
_ROW_TILE_WORDS = 8192  # With four warps, that is 64 registers of state for each thread.
_STRIP_WORDS = 96  # A thread of a column tile holds at most so many registers of state.
_THREAD_WORDS = 256  # A thread spills if its states and all that it loads for them take more.
_SHORT_ROW = 1024  # One tile holds such a row whole.

# The candidates for long rows, as elements, steps, warps and stages.
_LONG_ROW_TILES = (2048, 2048, 4, 1), (4096, 4096, 4, 1), (4096, 1024, 4, 3), (1024, 1024, 1, 1)
# Those for columns, as the bytes of a tile's row, warps and stages. Each set was the best on an
# H200 for its supply of lanes.
_CHUNKED_TILES = (128, 4, 3), (128, 4, 1), (128, 8, 1)
_FEW_LANES_TILES = (64, 4, 4), (128, 4, 4), (64, 8, 1)
_SOME_LANES_TILES = (128, 4, 4), (128, 8, 3), (64, 4, 4)
_MANY_LANES_TILES = (512, 1, 1), (128, 4, 1)


@dataclass(frozen=True)
class ScanPlan:
    template: str
    reason: str
    tiles: Callable[[int], list[Config]]  # It is given the bytes loaded for each element.
    vector: int = 1  # In the row templates, a thread loads so many steps at once.
    packed: bool = True  # A tile's lanes may span several values of `outer`.
    chunks: int = 1  # Programs walk so many pieces of each lane side by side.


def plan_scan(problem: ScanProblem, gpu: Gpu, settings: Settings) -> ScanPlan | Refusal:
    along_rows = problem.inner == 1 or (problem.steps_contiguous and not problem.lanes_contiguous)
    # Lanes that fill no sector are better scanned one by one, while they stay in the cache.
    shortest, longest = gpu.costs.cached_lane_lengths
    is_narrow = problem.lanes * problem.itemsize < SECTOR_BYTES
    along_rows |= is_narrow and shortest < problem.length <= longest
    must_repeat = settings.deterministic and problem.order_sensitive
    if not (settings.takes_all or must_repeat) and (refusal := _refusal(problem, gpu, along_rows)):
        return refusal
    # The tile decides how the sum is grouped, so where bits must repeat it is not left to a race.
    tune = problem.elements >= gpu.costs.tuned_scan_elements and not must_repeat
    return (_plan_rows if along_rows else _plan_columns)(problem, gpu, tune)


def _refusal(problem: ScanProblem, gpu: Gpu, along_rows: bool) -> Refusal | None:
    costs = gpu.costs
    is_short = problem.length <= costs.short_scan_length
    if is_short and problem.elements < costs.small_scan_elements:
        return Refusal("it is too small to gain")
    if along_rows:
        stock_copes = problem.length <= costs.stock_row_length or _has_many_rows(problem, gpu)
    else:
        stock_copes = is_short or problem.lanes >= costs.stock_columns_per_sm * gpu.sm_count
    if stock_copes and not along_rows and problem.inner * problem.itemsize < SECTOR_BYTES:
        return Refusal("its lanes are many, but too narrow to gain from vectors")
    if problem.beside_reduction and stock_copes:
        return Refusal("stock runs it in one kernel with a reduction over the same axis")
    return None


def _has_many_rows(problem: ScanProblem, gpu: Gpu) -> bool:
    return problem.lanes >= gpu.costs.rows_per_sm * gpu.sm_count


def _plan_rows(problem: ScanProblem, gpu: Gpu, tune: bool) -> ScanPlan:
    vector = VECTOR_BYTES // max(problem.itemsize, 2)
    whole = max(ceil_pow2(problem.length), vector)
    most = floor_pow2(_ROW_TILE_WORDS // problem.words)
    is_long = problem.length > (4 * most if problem.inner == 1 else most)
    if is_long and not _has_many_rows(problem, gpu):
        if problem.elements < gpu.sm_count * most:  # Tiles so large would not fill the card.
            most //= 4
        common = {"LANES": 1, "WINDOW": _WINDOW}
        tiles = [
            common | {"STEPS": steps, "THREADS": warps * WARP, "num_warps": warps}
            for steps, warps in ((most, 4), (most // 2, 4), (most // 2, 2))
        ]

        def light(loaded: int) -> list[Config]:
            share = _thread_elements(problem, loaded)
            fitting = [tile for tile in tiles if tile["STEPS"] <= share * tile["THREADS"]]
            return candidates(fitting or tiles[1:2], tune)

        return ScanPlan("lookback", "few, long rows", light, vector)

    # Where the input or the output runs across the lanes, a tile must be wide both ways.
    fewest_lanes = WARP if problem.lanes_contiguous or problem.inner > 1 else 1

    def tile(elements: int, steps: int, warps: int, stages: int, loaded: int) -> Config:
        share = max(_thread_elements(problem, loaded), vector)
        elements = min(elements, most * warps // 4, share * warps * WARP)
        steps = clamp(min(steps, whole), vector, max(elements // fewest_lanes, vector))
        lanes = min(max(elements // steps, 1), ceil_pow2(problem.lanes))
        stages = _stages(stages, lanes * steps * loaded, -(-problem.length // steps), gpu)
        return {"LANES": lanes, "STEPS": steps, "STAGES": stages, "num_warps": warps}

    exact = max(problem.length & -problem.length, WARP)  # It leaves no slot of a tile unused.
    short = (512 * vector, whole, 4, 1), (256 * vector, whole, 4, 1), (_SHORT_ROW, exact, 4, 1)
    shapes = short if whole <= _SHORT_ROW else _LONG_ROW_TILES
    return ScanPlan(
        "row_walk",
        "it runs along memory",
        lambda loaded: candidates([tile(*shape, loaded) for shape in shapes], tune),
        vector,
    )


def _plan_columns(problem: ScanProblem, gpu: Gpu, tune: bool) -> ScanPlan:
    costs, itemsize = gpu.costs, max(problem.itemsize, 2)
    vector = min(VECTOR_BYTES // itemsize, problem.inner & -problem.inner)
    inner_bytes, lane_bytes = problem.inner * itemsize, problem.lanes * itemsize
    packed = inner_bytes < 4 * LINE_BYTES and inner_bytes % LINE_BYTES != 0
    widest = ceil_pow2(problem.lanes if packed else problem.inner)
    supply = lane_bytes / gpu.sm_count
    has_many_lanes = supply >= costs.many_lane_bytes_per_sm
    # Deeper strips keep more loads in flight.
    deepest = min(16 if tune and (vector < 4 or has_many_lanes) else 8, ceil_pow2(problem.length))

    def depth_for(loaded: int) -> int:
        """The consecutive steps that one thread scans on its own."""
        elements = min(_STRIP_WORDS // problem.words, _thread_elements(problem, loaded))
        return min(max(floor_pow2(elements // vector), 2), deepest)

    shapes: tuple[tuple[int, int, int], ...]
    chunks, reason = 1, "its lanes lie side by side in memory"
    if supply < costs.few_lane_bytes_per_sm and problem.length >= 4 * CHUNK_UNIT:
        shapes, reason = _CHUNKED_TILES, "few, long columns"
        wanted = costs.chunk_programs_per_sm * gpu.sm_count // -(-lane_bytes // LINE_BYTES)
        most = min(_MOST_CHUNKS // problem.words, problem.length // CHUNK_UNIT)
        chunks = floor_pow2(min(wanted, most))
    elif supply < costs.some_lane_bytes_per_sm:
        shapes = _FEW_LANES_TILES
    else:
        shapes = _MANY_LANES_TILES if has_many_lanes else _SOME_LANES_TILES

    def tile(row_bytes: int, warps: int, stages: int, loaded: int) -> Config:
        depth, cells = depth_for(loaded), warps * WARP * vector  # Each thread has one vector.
        strips = max(cells // min(row_bytes // itemsize, widest), 1)
        strips = min(strips, ceil_pow2(-(-problem.length // depth)), CHUNK_UNIT // depth)
        lanes, steps = min(cells // strips, widest), strips * depth
        stages = _stages(stages, lanes * steps * loaded, -(-problem.length // steps), gpu)
        return {"LANES": lanes, "STRIPS": strips, "STAGES": stages, "num_warps": warps}

    def tiles(loaded: int) -> list[Config]:
        configs = [tile(*shape, loaded) for shape in shapes]
        if has_many_lanes:  # With a lane for each thread, no state crosses threads.
            lanes = min(4 * WARP, widest)
            configs.append({"LANES": lanes, "STRIPS": 1, "STAGES": 1, "num_warps": 4})
        return candidates([one | {"DEPTH": depth_for(loaded)} for one in configs], tune)

    return ScanPlan("column_walk", reason, tiles, packed=packed, chunks=chunks)


def _thread_elements(problem: ScanProblem, loaded: int) -> int:
    """`loaded` counts the bytes of every producer and consumer that is fused into the scan."""
    return floor_pow2(4 * _THREAD_WORDS // (4 * problem.words + loaded))


def _stages(wanted: int, tile_bytes: int, rounds: int, gpu: Gpu) -> int:
    """Each stage past the first holds every load of a tile in shared memory."""
    affordable = 1 + gpu.shared_bytes // 2 // max(tile_bytes, 1)
    return min(wanted, rounds, affordable)
