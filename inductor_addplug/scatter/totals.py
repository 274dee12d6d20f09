"""Sums over all entries of gathered rows, such as the gradient of a vector that scores each edge.

Stock does not split a reduction that reads only through indices, so a few programs walk all the
entries. Here the terms are first scattered into partial sums, which stock then adds up.
"""

import functools
from collections.abc import Sequence

import torch
from torch.fx import Node

from ..graph import building
from ..graph.laziness import table_gathers
from ..graph.nodes import FLOAT_DTYPES, accumulator_type, arguments, context_of, value
from ..graph.shapes import memory_order, numel_hint, same_sizes, size_hint
from ..graph.size_nodes import as_arguments
from ..hardware.targets import Gpu
from ..settings import Settings
from ..sites.gathers import RowGather, as_vector, read_gather
from ..sites.scatter import ScatterSite
from .plan import plan_scatters
from .plan_types import Segments
from .problem import problem_of
from .siblings import messages_of
from .sort.layout import PIECE

aten, prims = torch.ops.aten, torch.ops.prims

TOTALS = aten.sum.dim_IntList, aten.sum.default


def unsplit_gather(total: Node, gpu: Gpu, settings: Settings) -> RowGather | None:
    """A gather along whose many entries the node sums, if it reads nothing else as large."""
    terms, result = value(total.args[0]), value(total)
    is_float = terms.dtype in FLOAT_DTYPES and result.dtype in FLOAT_DTYPES
    if not is_float or not terms.ndim or list(memory_order(result)) != list(range(result.ndim)):
        return None
    axes = [axis % terms.ndim for axis in arguments(total).get("dim") or range(terms.ndim)]
    for gather in filter(None, map(read_gather, table_gathers(total.args[0]))):
        if gather.axis in axes and same_sizes(value(gather.node).shape, terms.shape):
            entries = size_hint(terms.size(gather.axis))
            is_long = entries >= max(gpu.costs.large_scatter_entries, numel_hint(result.shape))
            # Stock does split a sum of single numbers, since it then sees all of the index read.
            if (is_long or settings.takes_all) and numel_hint(terms.shape) > entries > 1:
                return gather
    return None


def split_total(
    total: Node, axis: int, sites: Sequence[ScatterSite], gpu: Gpu, settings: Settings
) -> None:
    """The partial sums share the pass of a scatter that reads the same rows, if there is one."""
    call, source = functools.partial(building.call, total, total), total.args[0]
    terms, dtype = value(source), accumulator_type(value(total).dtype)
    shape = list(terms.shape)
    if host := _host(total, axis, sites, gpu, settings):
        index, shape[axis] = as_vector(host), host.row_count
    else:
        (entries,) = as_arguments([shape[axis]], total.prev, ())
        how = {"dtype": torch.int64, "device": terms.device, "requires_grad": False}
        counting = call(prims.iota.default, entries, start=0, step=1, **how)
        index = call(aten.div.Tensor_mode, counting, PIECE, rounding_mode="floor")
        shape[axis] = shape[axis] // PIECE + 2  # A size that could be 1 would need a guard.
    sizes = as_arguments(shape, total.prev, ())
    zeros = call(aten.full.default, sizes, 0, dtype=dtype, device=terms.device)
    if terms.dtype != dtype:
        source = call(prims.convert_element_type.default, source, dtype)
    partial_sums = call(aten.index_put.default, zeros, [*[None] * axis, index], source, True)
    given = arguments(total)
    result = call(
        aten.sum.dim_IntList, partial_sums, given.get("dim") or [], given.get("keepdim", False)
    )
    if value(total).dtype != dtype:
        result = call(prims.convert_element_type.default, result, value(total).dtype)
    building.replace(total, result)


def _host(
    total: Node, axis: int, sites: Sequence[ScatterSite], gpu: Gpu, settings: Settings
) -> ScatterSite | None:
    shape, ours = value(total.args[0]).shape, set(table_gathers(total.args[0]))
    gathers = list(filter(None, map(read_gather, ours)))

    def serves(site: ScatterSite) -> bool:
        is_alike = site.entry_axes == [axis] and same_sizes(site.iteration_shape, shape)
        if not (is_alike and site.is_flat and ours & messages_of(site)):
            return False
        # Its index is then known before the total, and so is its number of rows.
        index, problem = as_vector(site), problem_of(site)
        is_known = (
            index is not None and index < total and any(g.finds_rows_of(site) for g in gathers)
        )
        (plan,) = plan_scatters([problem], gpu, settings)
        is_cheap = isinstance(plan, Segments) and 2 * problem.rows <= problem.entries
        return is_known and is_cheap and context_of(site.node) == context_of(total)

    return max(filter(serves, sites), key=lambda site: len(ours & messages_of(site)), default=None)
