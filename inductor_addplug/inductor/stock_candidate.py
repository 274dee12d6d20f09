"""Stock's own kernel for the nodes of a pointwise launch, as one more candidate in tuning."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
from torch._inductor import config
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V

from .sizes import product, size_hint
from .tuning import STOCK_KERNEL


class StockText(NamedTuple):
    source: str
    parameters: Sequence[str]  # Our kernel has each of them, under the same name.
    extents: Sequence[sympy.Expr]  # These follow them in a call.
    element_bytes: float  # what the kernel must load and store for each element


def stock_text(scheduling: Any, features: Any, ours: Any) -> StockText:
    """Our kernel has decided what is stored and what is overwritten, and stock's follows it."""
    schedule = features.node_schedule
    tiling, scores = scheduling.get_tiling_and_scores(
        schedule, features.numel, features.reduction_numel, features.coalesce_analysis
    )
    kernel = scheduling.kernel_type(tiling, features=features, tiling_scores=scores)
    # The copy shares the inputs and sizes, so our kernel is also given any that only stock's needs.
    kernel.args = copy.copy(ours.args)
    kernel.args.output_buffers = dict(ours.args.output_buffers)
    kernel.args.inplace_buffers = dict(ours.args.inplace_buffers)
    kernel.mutations |= ours.mutations
    with config.patch(inplace_buffers=False):
        scheduling.codegen_node_schedule_with_kernel(schedule, kernel)
    extents = [tree.numel for tree in kernel.active_range_trees()]
    renamed = kernel.rename_indexing(extents)
    with V.set_kernel_handler(kernel):
        source = kernel.codegen_kernel()
    for placeholder in (Placeholder.KERNEL_NAME, Placeholder.DESCRIPTIVE_NAME):
        source = source.replace(str(placeholder), STOCK_KERNEL)
    return StockText(
        source,
        [parameter.name for parameter in kernel.args.python_argdefs()[0]],
        renamed,
        kernel.estimate_kernel_num_bytes() / max(size_hint(product(extents)), 1),
    )
