"""The microseconds that each part of a plan takes. `benchmarks/calibrate.py` measures the terms."""

from ..graph.nodes import accumulator_type
from ..hardware.targets import SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from ..settings import Settings
from .problem import ScatterProblem
from .tiling import segment_tiles, single_launch_tile, stays_cached

_ROW_BYTES = 64  # An ordering has eight words for each row, which are written and then read.


def launch(gpu: Gpu, settings: Settings) -> float:
    """Most steps wait on the host, so a launch counts for the host's time."""
    costs = gpu.costs
    by_launcher = {
        "python": costs.python_launch,
        "cpp_wrapper": costs.cpp_wrapper_launch,
        "cuda_graphs": costs.cuda_graphs_launch,
    }
    return 0 if settings.as_if_large else by_launcher[settings.launcher]


def sort(problem: ScatterProblem, gpu: Gpu, settings: Settings, stable: bool = False) -> float:
    costs = gpu.costs
    latency, each = costs.sort_latency, costs.sort_entry
    if problem.is_sorted:
        each = costs.sorted_entry
    if stable or (settings.deterministic and not problem.is_sorted):
        latency, each = costs.radix_latency, costs.radix_entry
    fixed = 0 if settings.as_if_large else 2 * launch(gpu, settings) + latency
    return fixed + problem.entries * each + problem.rows * _ROW_BYTES * costs.byte


def segments(problem: ScatterProblem, gpu: Gpu, rows: int) -> float:
    """It visits so many rows, while the base is being read and written."""
    row_bytes = problem.width * problem.dtype.itemsize
    fetched = max(row_bytes, SECTOR_BYTES * (1 if problem.rows_contiguous else problem.width))
    fetched += problem.strided * problem.width * SECTOR_BYTES
    byte = gpu.costs.gathered_byte if problem.gathers else gpu.costs.byte
    # The ordering reads each stored operand out of turn, and so with a request for each entry.
    requests = 1 if problem.is_sorted else max(problem.streams, 1)
    summing = problem.entries * max(requests * gpu.costs.segment_entry, fetched * byte)
    tile = segment_tiles(problem, problem.dtype.itemsize, tune=False)[0]
    warps = -(-rows // tile["ROWS"]) * -(-problem.width // tile["COLUMNS"]) * tile["num_warps"]
    return max(summing, warps * gpu.costs.segment_warp - 2 * rows * row_bytes * gpu.costs.byte)


def atomics(problem: ScatterProblem, gpu: Gpu, replicas: int) -> float:
    """Each replica is filled and read once. A direct result is read again by its consumer."""
    costs = gpu.costs
    sector = costs.cached_atomic_sector if stays_cached(problem, gpu) else costs.atomic_sector
    passes = 2 * replicas or int(problem.has_consumer)
    moved = passes * problem.cells * accumulator_type(problem.dtype).itemsize
    return problem.entries * (costs.atomic_entry + problem.sectors * sector) + moved * costs.byte


def single_launch(problem: ScatterProblem, gpu: Gpu) -> float:
    """Its many short programs start while the base is being read and written."""
    tile = single_launch_tile(problem)
    programs = -(-problem.rows // tile["ROWS"]) * -(-problem.width // tile["COLUMNS"])
    hidden = 2 * problem.cells * problem.dtype.itemsize * gpu.costs.byte
    starting = max(programs * gpu.costs.single_launch_program - hidden, 0)
    return starting + segments(problem, gpu, 0) + lone_hub(problem, gpu)


def lone_hub(problem: ScatterProblem, gpu: Gpu) -> float:
    """If all entries of a batch go to one row of a single launch, one warp takes them in turn."""
    costs, whole = gpu.costs, VECTOR_BYTES // problem.dtype.itemsize
    vector = 1 if problem.strided else min(whole, problem.width & -problem.width)
    columns = single_launch_tile(problem)["COLUMNS"]
    operands = max(problem.streams + problem.gathers, 1)
    loads = operands * -(-columns // (WARP * vector))
    is_simple = operands == 1 and loads <= 2
    return problem.batch_entries * (costs.serial_entry if is_simple else loads * costs.serial_load)
