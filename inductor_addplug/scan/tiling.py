"""The tiles of each scan template. Pure, like the plans."""

from collections.abc import Callable
from dataclasses import dataclass

from ..hardware.targets import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import Config, candidates, ceil_pow2, clamp, floor_pow2
from .problem import ScanProblem

_WINDOW = 128  # So many tiles look back to the same prefix. It beat 32 and 512 on an H200.
_WINDOW_WORDS = 1024  # A window of wide tiles is shorter, so that its states fit in registers.
_ROW_TILE_WORDS = 8192  # With four warps, that is 64 registers of state for each thread.
_STRIP_WORDS = 96  # A thread of a column tile holds at most so many registers of state.
_SPLIT_WORDS = 32  # It holds at least so many if it looks back, which takes long.
_THREAD_WORDS = 256  # A thread spills if its states and all that it loads for them take more.
_SHORT_ROW = 1024  # One tile holds such a row whole.
_NARROW_DEPTH = 4  # Where a row fills no sector, a deeper strip would scatter a warp's stores.
_LONG_COLUMN = 256  # The narrow lanes of one `outer` then fill a tile.
HEAVIEST = 2**10  # No tile shrinks further for more bytes loaded.

_LONG_ROW_TILE = 2048, 2048, 4, 1  # as elements, steps, warps and stages
# The candidates for columns, as the bytes of a tile's row, warps and stages. Each set was the
# best on an H200 for its supply of lanes.
_SPLIT_TILES = (128, 8, 1), (64, 4, 1)
_FEWEST_LANES_TILE = 16, 8, 1  # It halves each sector, but puts more of the card to work.
_FEW_LANES_TILES = (64, 4, 4), (64, 8, 1)
_SOME_LANES_TILES = (128, 4, 4), (64, 4, 4)
_MANY_LANES_TILES = (512, 1, 1), (128, 4, 1)


@dataclass(frozen=True)
class Tiling:
    tiles: Callable[[int], list[Config]]  # It is given the bytes loaded for each element.
    in_strips: bool  # These are the tiles of columns, and not of rows.
    packed: bool  # A tile's lanes may span several values of `outer`.
    vector: int = 1  # In a tile of rows, a thread loads so many steps at once.


def fewest_lanes(problem: ScanProblem) -> int:
    """Of a tile of rows. Where the input or the output runs across them, it is wide both ways."""
    is_crossed = problem.lanes_contiguous or problem.inner > 1
    return min(WARP, _ceil_lanes(problem)) if is_crossed else 1


def lanes_in_a_vector(problem: ScanProblem) -> int:
    return min(VECTOR_BYTES // max(problem.itemsize, 2), problem.inner & -problem.inner)


def row_tiling(problem: ScanProblem, gpu: Gpu, is_split: bool, tune: bool) -> Tiling:
    vector, together = VECTOR_BYTES // max(problem.itemsize, 2), fewest_lanes(problem)
    whole = max(ceil_pow2(problem.length), vector)
    most = floor_pow2(_ROW_TILE_WORDS // problem.words)

    def split(loaded: int) -> list[Config]:
        # The largest tiles would not fill the card, or much of each lane's last would be padding.
        is_small = problem.elements < gpu.sm_count * most or problem.length * together < 4 * most
        size = most // 2 if problem.is_costly else most
        # Only a cheap scan needs large tiles if its length grows.
        size = most // 4 if is_small and (problem.fixed_length or problem.is_costly) else size
        shapes = (size, 4), (size // 2, 4)
        share = _thread_elements(problem, loaded)
        fitting = [(cells, warps) for cells, warps in shapes if cells <= share * warps * WARP]
        return [
            _looking_back(problem, together, warps) | {"STEPS": max(cells // together, vector)}
            for cells, warps in fitting or shapes[1:]
        ]

    def tile(elements: int, steps: int, warps: int, stages: int, loaded: int) -> Config:
        share = max(_thread_elements(problem, loaded), vector)
        elements = min(elements, most * warps // 4, share * warps * WARP)
        steps = clamp(min(steps, whole), vector, max(elements // together, vector))
        lanes = min(max(elements // steps, 1), _ceil_lanes(problem))
        stages = _stages(stages, lanes * steps * loaded, -(-problem.length // steps), gpu)
        return {"LANES": lanes, "STEPS": steps, "STAGES": stages, "num_warps": warps}

    short = (512 * vector, whole, 4, 1), (256 * vector, whole, 4, 1)

    def walking(loaded: int) -> list[Config]:
        return [
            tile(*shape, loaded) for shape in (short if whole <= _SHORT_ROW else [_LONG_ROW_TILE])
        ]

    tiles = split if is_split else walking
    return Tiling(lambda loaded: candidates(tiles(loaded), tune), False, True, vector)


def column_tiling(problem: ScanProblem, gpu: Gpu, is_split: bool, tune: bool) -> Tiling:
    costs, itemsize = gpu.costs, max(problem.itemsize, 2)
    vector = lanes_in_a_vector(problem)
    inner_bytes, supply = problem.inner * itemsize, problem.lanes * itemsize / gpu.sm_count
    is_narrow = inner_bytes < SECTOR_BYTES and problem.length >= _LONG_COLUMN
    leaves_gaps = inner_bytes < 4 * LINE_BYTES and inner_bytes % LINE_BYTES != 0
    packed = leaves_gaps and problem.outer > 1 and not is_narrow
    widest = _ceil_lanes(problem) if packed else ceil_pow2(problem.inner)
    has_many_lanes = supply >= costs.many_lane_bytes_per_sm and not is_split
    # Deeper strips keep more loads in flight.
    deepest = 16 if is_split or (tune and (vector < 4 or has_many_lanes)) else 8
    deepest = min(_NARROW_DEPTH if is_narrow else deepest, ceil_pow2(problem.length))

    shapes: tuple[tuple[int, int, int], ...]
    if is_split:
        shapes = _SPLIT_TILES
    elif problem.fixed_lanes and supply < costs.few_lane_bytes_per_sm:
        shapes = (_FEWEST_LANES_TILE,)
    elif supply < costs.some_lane_bytes_per_sm:
        shapes = _FEW_LANES_TILES
    else:
        shapes = _MANY_LANES_TILES if has_many_lanes else _SOME_LANES_TILES

    def tile(row_bytes: int, warps: int, stages: int, loaded: int) -> Config:
        held = min(_STRIP_WORDS // problem.words, _thread_elements(problem, loaded))
        # A thread scans so many consecutive steps on its own.
        depth = min(max(floor_pow2(held // vector), 4 if is_split else 2), deepest)
        wanted = min(held, _SPLIT_WORDS // problem.words) if is_split or is_narrow else 1
        cells = warps * WARP * max(vector, floor_pow2(wanted // depth))
        strips = max(cells // min(row_bytes // itemsize, widest), 1)
        strips = min(strips, ceil_pow2(-(-problem.length // depth)))
        lanes, steps = min(cells // strips, widest), strips * depth
        if is_split:
            return _looking_back(problem, lanes, warps) | {"STEPS": steps, "DEPTH": depth}
        stages = _stages(stages, lanes * steps * loaded, -(-problem.length // steps), gpu)
        return {
            "LANES": lanes,
            "STEPS": steps,
            "DEPTH": depth,
            "STAGES": stages,
            "num_warps": warps,
        }

    return Tiling(
        lambda loaded: candidates([tile(*shape, loaded) for shape in shapes], tune), True, packed
    )


def _looking_back(problem: ScanProblem, lanes: int, warps: int) -> Config:
    window = min(floor_pow2(_WINDOW_WORDS // (lanes * problem.words)), _WINDOW)
    window = max(window, warps * WARP // lanes, 2)
    return {"LANES": lanes, "WINDOW": window, "THREADS": warps * WARP, "num_warps": warps}


def _ceil_lanes(problem: ScanProblem) -> int:
    """No tile needs more lanes than this."""
    return ceil_pow2(problem.lanes) if problem.fixed_lanes else _ROW_TILE_WORDS


def _thread_elements(problem: ScanProblem, loaded: int) -> int:
    """`loaded` counts the bytes of every producer and consumer that is fused into the scan."""
    return floor_pow2(4 * _THREAD_WORDS // (4 * problem.words + loaded))


def _stages(wanted: int, tile_bytes: int, rounds: int, gpu: Gpu) -> int:
    """Each stage past the first holds every load of a tile in shared memory."""
    affordable = 1 + gpu.shared_bytes // 2 // max(tile_bytes, 1)
    return min(wanted, rounds, affordable)
