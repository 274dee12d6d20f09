"""The tiles of each scatter template. Pure, like the plans."""

from collections.abc import Sequence

from ..graph.nodes import accumulator_type
from ..hardware.targets import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from ..hardware.tiles import Config, candidates, ceil_pow2, clamp
from ..settings import Settings
from ..workarounds import faults
from .problem import ScatterProblem

# The candidates for sorted segments, as the bytes of a row and the warps. Where rows are gathered
# from a table, a narrow tile keeps its slice of the table in L2. Otherwise long runs suit DRAM.
_GATHERING_TILES = (2 * LINE_BYTES, 1), (4 * LINE_BYTES, 2), (LINE_BYTES, 1)
_SHORT_GATHERING_TILES = (4 * LINE_BYTES, 2), (2 * LINE_BYTES, 1)
_STREAMING_TILES = (8 * LINE_BYTES, 1), (4 * LINE_BYTES, 1)
_SHORT_SEGMENT = 4  # With fewer entries to a row, visiting the rows costs more than gathering.
MOST_COLUMNS = 16 * WARP
# Those for SDDMM, as the bytes of a row, the rows of a thread and the warps. With few threads to
# a row, its sum takes few shuffles.
_SDDMM_TILES = (LINE_BYTES, 2, 4), (LINE_BYTES, 4, 2)
_SDDMM_HEAD_BYTES = range(SECTOR_BYTES, 8 * LINE_BYTES + 1)
# Those for atomics, as the cells and the warps. One warp merges its runs with no barrier.
_ATOMIC_TILE, _ONE_WARP_ATOMIC_TILE = (1024, 4), (512, 1)
_ATOMIC_ENTRIES = 16, 256
_IN_THREAD_CELLS = 2048
ATOMIC_WIDTHS = 4, 16, 64  # A width that can change gets tiles for each range up to these.
_COMPARED_PAIRS = (
    16 * WARP
)  # One warp of a single launch holds so many pairs of a row and an entry.


def stays_cached(problem: ScatterProblem, gpu: Gpu) -> bool:
    return problem.cells * accumulator_type(problem.dtype).itemsize <= gpu.cached_bytes


def segment_tiles(
    problem: ScatterProblem, itemsize: int, tune: bool, whole_rows: bool = False
) -> list[Config]:
    """A few neighbouring threads sum one row, and each loads one vector at a time."""
    width = problem.width
    shapes: Sequence[tuple[int, int]] = _GATHERING_TILES if problem.gathers else _STREAMING_TILES
    if problem.gathers and problem.entries < _SHORT_SEGMENT * problem.rows:
        shapes = _SHORT_GATHERING_TILES
    if whole_rows:
        shapes = [(ceil_pow2(width) * itemsize, warps) for warps in (1, 2)]
    tiles = [_row_tile(width, itemsize, row_bytes, 1, warps) for row_bytes, warps in shapes]
    return candidates(tiles, tune)


def sddmm_tiles(
    entries: int, heads: int, width: int, itemsize: int, gpu: Gpu, settings: Settings
) -> list[Config]:
    """There are none where stock's reduction does as well, as on small tables."""
    is_large = settings.takes_all or entries * heads * width >= gpu.costs.sddmm_elements
    if not is_large or width * itemsize not in _SDDMM_HEAD_BYTES:
        return []
    tiles = [_row_tile(width, itemsize, *shape) for shape in _SDDMM_TILES]
    return candidates(tiles, not settings.deterministic)


def _row_tile(width: int, itemsize: int, row_bytes: int, rows_a_thread: int, warps: int) -> Config:
    columns = min(ceil_pow2(width), row_bytes // itemsize, MOST_COLUMNS)
    vector = min(VECTOR_BYTES // itemsize, width & -width)  # It must divide the width.
    threads_a_row = max(columns // vector, 1)
    rows = rows_a_thread * max(warps * WARP // threads_a_row, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def single_launch_tile(problem: ScatterProblem, in_place: bool = False) -> Config:
    entries = ceil_pow2(problem.entries if in_place else problem.batch_entries)
    itemsize = problem.dtype.itemsize
    if faults.SCAN_SHORTER_THAN_A_VECTOR.is_present:
        # The index is scanned in the layout of the messages, whose elements can be single bytes.
        entries = max(entries, VECTOR_BYTES)
    # A row with many entries loads more of them at once, and so takes fewer columns.
    unroll = min(clamp(ceil_pow2(2 * problem.entries // problem.rows), 4, 16), entries)
    tile = _row_tile(problem.width, itemsize, (8 if unroll <= 4 else 4) * LINE_BYTES, 1, 1)
    rows = clamp(_COMPARED_PAIRS // entries, 1, tile["ROWS"])
    return tile | {"ROWS": rows, "ENTRIES": entries, "UNROLL": unroll}


def has_few_rows(problem: ScatterProblem, gpu: Gpu) -> bool:
    """Whether many entries of a tile share a row, and the rows are wide enough to repay a sum."""
    return problem.rows <= gpu.costs.few_rows and problem.width >= WARP


def atomic_tiles(
    problem: ScatterProblem, gpu: Gpu, width: int, merges_runs: bool, tune: bool
) -> list[Config]:
    """Whole rows, or one cache line of them at a time where that keeps the sums in L2."""
    # A thread holds its columns of all the entries, and so sums them with no exchange.
    columns = min(ceil_pow2(width), 4 * WARP)
    in_thread = _atomic_tile(_IN_THREAD_CELLS // columns, columns, 1, in_thread=True)
    if has_few_rows(problem, gpu):
        return [in_thread]
    is_cached, line = stays_cached(problem, gpu), LINE_BYTES // 4
    columns = columns if is_cached or width < 2 * line else line
    is_one_vector = columns <= VECTOR_BYTES // 4
    cells, warps = _ONE_WARP_ATOMIC_TILE if merges_runs and is_one_vector else _ATOMIC_TILE
    tiles = [_atomic_tile(clamp(cells // columns, *_ATOMIC_ENTRIES), columns, warps)]
    if width <= WARP:
        # Short tiles suit an index that jumps about. If it does not, they start too many programs.
        tiles.append(_atomic_tile(2 * WARP if problem.width in (1, 2, 4) else WARP, columns, 1))
    else:
        tiles.append(in_thread)  # It suits a sorted index.
    return candidates(tiles, tune and is_cached)  # Tuning would copy a large table.


def _atomic_tile(entries: int, columns: int, warps: int, in_thread: bool = False) -> Config:
    return {"ENTRIES": entries, "COLUMNS": columns, "IN_THREAD": int(in_thread), "num_warps": warps}


def private_tile(width: int | None) -> Config:
    """Each thread has one cell. A width that can change stays within a warp."""
    columns = ceil_pow2(width or WARP)
    return {"ENTRIES": max(WARP // columns, 1), "COLUMNS": columns, "num_warps": 1}
