"""The tables that scatters gather from."""

import functools
from collections.abc import Iterable
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ..inductor.retarget import Lowered, obstacle, retarget
from ..inductor.sizes import size_hint

_CHEAP_OPERATIONS = 10


def store_costly_tables(gathers: Iterable[Node]) -> None:
    """Stock computes a lazy table anew for each entry that gathers from it."""
    for gather in gathers:
        lower = functools.partial(_lower_gather, gather.target, gather.args, gather.kwargs)
        if not obstacle(gather):
            retarget(gather, lower)


def _lower_gather(op: Any, args: Any, kwargs: Any, lowered: Lowered) -> Any:
    table = lowered(args[0])
    if _is_costly(table):
        table.realize()
    return lowering.lowerings[op](*lowered(args), **lowered(kwargs))


def _is_costly(table: Any) -> bool:
    """Whether computing an element takes more bytes than loading it would, or much arithmetic."""
    lazy = table
    while isinstance(lazy, ir.MutableBox | ir.BaseView):
        lazy = lazy.data
    if not isinstance(lazy, ir.Pointwise):
        return False
    elements = size_hint(lazy.get_numel())
    loaded = sum(
        V.graph.get_dtype(read.name).itemsize
        for read in lazy.get_reads()
        if 2 * size_hint(read.get_numel()) >= elements
    )
    is_long = lazy.inner_fn_opcount().num_ops > _CHEAP_OPERATIONS
    return bool(loaded > lazy.get_dtype().itemsize or is_long)
