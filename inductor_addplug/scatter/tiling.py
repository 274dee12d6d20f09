"""The tiles of each scatter template. Pure, like the plans."""

from ..graph.nodes import accumulator_type
from ..hardware.targets import SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import Config, candidates, ceil_pow2, clamp
from ..settings import Settings
from .problem import ScatterProblem

CACHED_BYTES = 22 * 2**20  # what stays in L2 beside a stream
_LINE_BYTES = 128


def stays_cached(problem: ScatterProblem) -> bool:
    return problem.rows * problem.width * accumulator_type(problem.dtype).itemsize <= CACHED_BYTES


def segment_tiles(width: int, itemsize: int, gathers: bool, tune: bool) -> list[Config]:
    """A head of threads sums one row, sixteen bytes a lane.

    Where rows are gathered from a table, one cache line of columns at a time keeps that slice
    of the table in L2. Where each row is read once, long runs suit DRAM.
    """
    vector = max(VECTOR_BYTES // itemsize, 1)

    def tile(row_bytes: int, warps: int) -> Config:
        columns = min(ceil_pow2(width), row_bytes // itemsize, WARP * 16)
        threads = max(columns // min(vector, width & -width), 1)
        return {"ROWS": max(warps * WARP // threads, 1), "COLUMNS": columns, "num_warps": warps}

    if gathers:
        shapes = [(_LINE_BYTES, 1), (2 * _LINE_BYTES, 1), (4 * _LINE_BYTES, 2)]
    else:
        shapes = [(8 * _LINE_BYTES, 1), (4 * _LINE_BYTES, 1), (4 * _LINE_BYTES, 2)]
    return candidates([tile(*shape) for shape in shapes], tune)


def sddmm_tiles(
    entries: int, heads: int, width: int, itemsize: int, target: Gpu, settings: Settings
) -> list[Config]:
    """None where stock's reduction does as well: with one head, or tables that stay cached."""
    is_large = settings.force or entries * heads * width >= 2**26
    if not is_large or heads < 2 or not SECTOR_BYTES <= width * itemsize <= 8 * _LINE_BYTES:
        return []

    def tile(row_bytes: int, rows_a_thread: int, warps: int) -> Config:
        # Few threads to a row make its sum take few shuffles.
        columns = min(ceil_pow2(width), row_bytes // itemsize)
        threads = max(columns // min(VECTOR_BYTES // itemsize, width & -width), 1)
        rows = rows_a_thread * max(warps * WARP // threads, 1)
        return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}

    tiles = [tile(_LINE_BYTES, 2, 4), tile(_LINE_BYTES // 2, 1, 4), tile(_LINE_BYTES, 4, 2)]
    return candidates(tiles, not target.deterministic)


def upper_level_tile(width: int) -> Config:
    """PartialSums of partials are few, so narrow tiles spread them over more programs."""
    return segment_tiles(min(width, WARP), 4, gathers=True, tune=False)[0]


def single_launch_tile(problem: ScatterProblem) -> Config:
    entries = max(ceil_pow2(problem.entries), 2)  # Triton 3.6 cannot compile a scan of one element
    columns = min(ceil_pow2(problem.width), 256)
    return {"ENTRIES": entries, "BATCH": min(entries, 16), "COLUMNS": columns, "num_warps": 4}


def atomic_tiles(
    problem: ScatterProblem, width: int, merges_runs: bool, tune: bool
) -> list[Config]:
    """Whole rows, or one cache line of them at a time where that keeps the sums in L2."""
    columns = min(ceil_pow2(width), 128 if stays_cached(problem) or width < 64 else 32)
    is_one_warp = merges_runs and columns <= 4  # which needs no barrier to merge its runs
    cells, warps = (512, 1) if is_one_warp else (1024, 4)
    tiles = [{"ENTRIES": clamp(cells // columns, 16, 256), "COLUMNS": columns, "num_warps": warps}]
    if width <= WARP:
        # Short tiles suit an index that jumps about. If it does not, they start too many programs.
        entries = 2 * WARP if problem.width in (1, 2, 4) else WARP
        tiles.append({"ENTRIES": entries, "COLUMNS": columns, "num_warps": 1})
    return candidates(tiles, tune and stays_cached(problem))  # tuning copies the table


def private_tile(width: int) -> Config:
    """One cell for each thread."""
    columns = ceil_pow2(width)
    return {"ENTRIES": max(WARP // columns, 1), "COLUMNS": columns, "num_warps": 1}
