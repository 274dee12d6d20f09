"""What the plans of all strategies ask about a scatter."""

from ..hardware.targets import Gpu
from ..settings import Settings
from .problem import ScatterProblem


def counts_as_large(problem: ScatterProblem, gpu: Gpu, settings: Settings) -> bool:
    return settings.as_if_large or problem.entries >= gpu.costs.large_scatter_entries


def counts_as_sparse(problem: ScatterProblem, gpu: Gpu) -> bool:
    has_few_entries = problem.rows >= gpu.costs.sparse_rows_per_entry * problem.entries
    return has_few_entries and problem.cells >= gpu.costs.sparse_cells


def tunes(problem: ScatterProblem, fewest_elements: int, gpu: Gpu, settings: Settings) -> bool:
    """Each tile must be compiled, which only a long kernel repays."""
    is_long = settings.as_if_large or problem.entries * problem.width >= fewest_elements
    return is_long and counts_as_large(problem, gpu, settings) and not settings.deterministic


def order_matters(problem: ScatterProblem, settings: Settings) -> bool:
    is_exact = not problem.dtype.is_floating_point or problem.combiner in ("amax", "amin")
    return settings.deterministic and not is_exact
