"""Stock's `index_fill` of a strided tensor leaves an update in a functional graph, and so fails.

The gradient of `index_reduce(include_self=False)` has one.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import compile_fx, config

from ..graph.shapes import laid_out_like
from . import faults

aten = torch.ops.aten


def decompositions(patches: Mapping[str, Any]) -> dict[Any, Callable[..., Any]] | None:
    """None stands for stock's own table."""
    if not faults.STRIDED_INDEX_FILL.is_present:
        return None
    with config.patch(patches):
        table = compile_fx.select_decomp_table()
    fills = table.keys() & {aten.index_fill.int_Scalar, aten.index_fill.int_Tensor}
    return {**table, **{op: partial(_on_a_dense_copy, table[op]) for op in fills}}


def _on_a_dense_copy(fill: Callable[..., Tensor], tensor: Tensor, *args: Any) -> Tensor:
    filled = fill(tensor.clone(memory_format=torch.contiguous_format), *args)
    return laid_out_like(filled, torch.empty_like(tensor))
