"""A scan site's running state, as loads of Inductor's IR and a monoid that combines them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.subgraph_lowering import InputDescriptor, lower_pointwise_subgraph
from torch._inductor.virtualized import OpsWrapper, ops
from torch.utils._pytree import tree_leaves

from ..graph.nodes import accumulator_type
from ..inductor.buffers import reader
from ..inductor.retarget import Lowered
from ..inductor.sizes import fits_int32
from ..monoids import Monoid, State, side_by_side
from ..sites.scan import ScanSite


class ScanInput(NamedTuple):
    """One value of the state."""

    load: Callable[..., Any]  # It takes a point of the scanned tensor.
    dtype: torch.dtype  # while running
    output: torch.dtype | None = None  # A value with no output only helps the others along.


def state_of(sites: Sequence[ScanSite], lowered: Lowered) -> tuple[Monoid, list[ScanInput]]:
    """The state of these scans, run side by side."""
    states = [(_by_function if site.function else _by_name)(site, lowered) for site in sites]
    inputs = [value for _, values in states for value in values]
    return side_by_side([monoid for monoid, _ in states]), inputs


def _input(x: Any, is_output: bool) -> ScanInput:
    read, wide = reader(x), accumulator_type(x.get_dtype())
    output = x.get_dtype() if is_output else None
    return ScanInput(lambda *point: ops.to_dtype(read(*point), wide), wide, output)


def _by_name(site: ScanSite, lowered: Lowered) -> tuple[Monoid, list[ScanInput]]:
    x, *helpers = lowered(site.operands)
    inputs = [_input(lowering.to_dtype(x, site.outputs[0].dtype), is_output=True)]
    if not site.wants_positions:
        return site.monoid(), inputs + [_input(helper, is_output=False) for helper in helpers]
    dtype = torch.int32 if fits_int32(x.get_size()[site.axis : site.axis + 1]) else torch.int64

    def position(*point: Any) -> Any:
        return ops.index_expr(point[site.axis] if point else 0, dtype)

    return site.monoid(dtype), [*inputs, ScanInput(position, dtype, torch.int64)]


def _by_function(site: ScanSite, lowered: Lowered) -> tuple[Monoid, list[ScanInput]]:
    """A user's function has no known identity, so one more value marks the empty state.

    Triton's scans take no further arguments, so outside values travel in the state too.
    """
    xs = lowered(site.operands)
    device, count = xs[0].get_device(), len(xs)
    outside = [_along_scan(value, xs[0]) for value in lowered(site.closure)]
    dtypes = [x.get_dtype() for x in (*xs, *xs, *outside)]
    parameters = [InputDescriptor(dtype, device) for dtype in dtypes]
    function = lower_pointwise_subgraph(lowered(site.function), parameters)
    values = [_input(x, number < count) for number, x in enumerate((*xs, *outside))]

    def combine(_: Any, earlier: State, later: State) -> State:
        narrowed = map(ops.to_dtype, [*earlier[:count], *later[:-1]], dtypes)
        joined = [*tree_leaves(function(*map(OpsWrapper._unwrap, narrowed))), *later[count:-1]]
        zero = ops.constant(0, torch.int32)
        has_earlier, has_later = ops.ne(earlier[-1], zero), ops.ne(later[-1], zero)
        state = [
            ops.where(has_later, ops.where(has_earlier, ops.to_dtype(both, value.dtype), new), old)
            for value, both, old, new in zip(values, joined, earlier, later, strict=False)
        ]
        return [*state, ops.bitwise_or(earlier[-1], later[-1])]

    inputs = [*values, ScanInput(lambda *_: ops.constant(1, torch.int32), torch.int32)]
    return Monoid(tuple(value.dtype for value in inputs), (0,) * len(inputs), combine), inputs


def _along_scan(value: Any, like: Any) -> Any:
    """An outside tensor or number, broadcast to the scanned shape."""
    if isinstance(value, ir.IRNode):
        return lowering.expand(value, like.get_size())
    dtype = torch.int64 if sympy.sympify(value).is_integer else torch.float64
    return lowering.full(like.get_size(), value, dtype=dtype, device=like.get_device())
