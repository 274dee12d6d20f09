"""The tiles of each scatter template. Pure, like the plans."""

from ..graph.nodes import accumulator_type
from ..hardware.targets import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import Config, candidates, ceil_pow2, clamp
from ..settings import Settings
from ..workarounds import faults
from .problem import ScatterProblem

# The candidates for sorted segments, as the bytes of a row and the warps. Where rows are gathered
# from a table, a narrow tile keeps its slice of the table in L2. Otherwise long runs suit DRAM.
_GATHERING_TILES = (LINE_BYTES, 1), (2 * LINE_BYTES, 1), (4 * LINE_BYTES, 2)
_STREAMING_TILES = (8 * LINE_BYTES, 1), (4 * LINE_BYTES, 1), (4 * LINE_BYTES, 2)
_MOST_COLUMNS = 16 * WARP
# Those for SDDMM, as the bytes of a row, the rows of a thread and the warps. With few threads to
# a row, its sum takes few shuffles.
_SDDMM_TILES = (LINE_BYTES, 2, 4), (LINE_BYTES // 2, 1, 4), (LINE_BYTES, 4, 2)
_SDDMM_HEAD_BYTES = range(SECTOR_BYTES, 8 * LINE_BYTES + 1)
# Those for atomics, as the cells and the warps. One warp merges its runs with no barrier.
_ATOMIC_TILE, _ONE_WARP_ATOMIC_TILE = (1024, 4), (512, 1)
_ATOMIC_ENTRIES = 16, 256


def stays_cached(problem: ScatterProblem, gpu: Gpu) -> bool:
    return problem.cells * accumulator_type(problem.dtype).itemsize <= gpu.cached_bytes


def segment_tiles(width: int, itemsize: int, gathers: bool, tune: bool) -> list[Config]:
    """A few neighbouring threads sum one row, and each loads one vector at a time."""
    shapes = _GATHERING_TILES if gathers else _STREAMING_TILES
    tiles = [_row_tile(width, itemsize, row_bytes, 1, warps) for row_bytes, warps in shapes]
    return candidates(tiles, tune)


def sddmm_tiles(
    entries: int, heads: int, width: int, itemsize: int, gpu: Gpu, settings: Settings
) -> list[Config]:
    """There are none where stock's reduction does as well: with one head, or small tables."""
    is_large = settings.force or entries * heads * width >= gpu.costs.sddmm_elements
    if not is_large or heads < 2 or width * itemsize not in _SDDMM_HEAD_BYTES:
        return []
    tiles = [_row_tile(width, itemsize, *shape) for shape in _SDDMM_TILES]
    return candidates(tiles, not settings.deterministic)


def _row_tile(width: int, itemsize: int, row_bytes: int, rows_a_thread: int, warps: int) -> Config:
    columns = min(ceil_pow2(width), row_bytes // itemsize, _MOST_COLUMNS)
    vector = min(VECTOR_BYTES // itemsize, width & -width)  # It must divide the width.
    threads_a_row = max(columns // vector, 1)
    rows = rows_a_thread * max(warps * WARP // threads_a_row, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def upper_level_tile(width: int) -> Config:
    """Partial sums of partial sums are few, so narrow tiles spread them over more programs."""
    return segment_tiles(min(width, WARP), itemsize=4, gathers=True, tune=False)[0]


def single_launch_tile(problem: ScatterProblem) -> Config:
    entries = ceil_pow2(problem.entries)
    batch = min(entries, 16)
    if faults.SCAN_SHORTER_THAN_A_VECTOR.is_present:
        # The index is scanned in the layout of the messages, whose elements can be single bytes.
        entries = max(entries, VECTOR_BYTES)
    columns = min(ceil_pow2(problem.width), 256)
    return {"ENTRIES": entries, "BATCH": batch, "COLUMNS": columns, "num_warps": 4}


def atomic_tiles(
    problem: ScatterProblem, gpu: Gpu, width: int, merges_runs: bool, tune: bool
) -> list[Config]:
    """Whole rows, or one cache line of them at a time where that keeps the sums in L2."""
    is_cached, line = stays_cached(problem, gpu), LINE_BYTES // 4
    columns = min(ceil_pow2(width), 4 * line if is_cached or width < 2 * line else line)
    is_one_vector = columns <= VECTOR_BYTES // 4
    cells, warps = _ONE_WARP_ATOMIC_TILE if merges_runs and is_one_vector else _ATOMIC_TILE
    entries = clamp(cells // columns, *_ATOMIC_ENTRIES)
    tiles = [{"ENTRIES": entries, "COLUMNS": columns, "num_warps": warps}]
    if width <= WARP:
        # Short tiles suit an index that jumps about. If it does not, they start too many programs.
        entries = 2 * WARP if problem.width in (1, 2, 4) else WARP
        tiles.append({"ENTRIES": entries, "COLUMNS": columns, "num_warps": 1})
    return candidates(tiles, tune and is_cached)  # Tuning would copy a large table.


def private_tile(width: int) -> Config:
    """Each thread has one cell."""
    columns = ceil_pow2(width)
    return {"ENTRIES": max(WARP // columns, 1), "COLUMNS": columns, "num_warps": 1}
