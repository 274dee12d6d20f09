"""`segment_reduce` and its backward.

Forward is brought to the one form that `strategies/ranges.py` takes. Backward finds each entry's
segment, and gathers.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import report
from ...graph import building
from ...graph.nodes import FLOAT_DTYPES, accumulator_type, arguments, value
from ...graph.shapes import same_sizes
from ...graph.size_nodes import as_arguments
from ...graph.spelling import spell_out
from ...hardware.targets import Gpu
from ...passes.extremes import materialize
from ...report import Refusal
from ...settings import Settings
from ..strategies.ranges import claim_ranges
from .host import cannot_wait, required

aten = torch.ops.aten

_COMBINERS = {"sum": "sum", "mean": "sum", "max": "amax", "min": "amin"}
_IDENTITIES = {"sum": 0.0, "amax": -math.inf, "amin": math.inf}


class _Call(NamedTuple):
    reduce: str
    has_lengths: bool  # Otherwise its bounds are offsets.
    initial: float | None


def take_segment_reduce(node: Node, gpu: Gpu, settings: Settings) -> Refusal | None:
    given = arguments(node)
    if isinstance(found := _read(given, value(node)), Refusal):
        return found
    call, bounds = found
    data, checks = value(given["data"]), call.has_lengths and not given["unsafe"]
    if checks and (refusal := cannot_wait(settings)):
        return Refusal(f"{refusal.reason}; unsafe=True makes no check")
    # A vector would have one thread for each segment. ATen has many, but adds in the data's type.
    stays = data.ndim == 1 and not settings.takes_all
    if stays and (data.dtype.itemsize >= 4 or _COMBINERS[call.reduce] != "sum"):
        return Refusal("ATen shares each segment of a vector among many threads")
    for reduction in _reductions(spell_out(node, _forward, call, checks, given["data"], bounds)):
        if stays:
            report.record(reduction, None, "ATen sums the segments of a vector, here in float32")
        else:
            claim_ranges(reduction, gpu, settings)
    return None


def take_segment_backward(node: Node, gpu: Gpu, settings: Settings) -> Refusal | None:
    given = arguments(node)
    if isinstance(found := _read(given, value(given["grad"])), Refusal):
        return found
    call, bounds = found
    operands = given["grad"], given["output"], given["data"], bounds
    report.record(node, "gathers", "each entry reads the gradient of its segment")
    for reduction in _reductions(spell_out(node, _backward, call, *operands)):
        claim_ranges(reduction, gpu, settings)
    return None


def forget_summed_data(node: Node) -> None:
    """In the joint graph. The gradient of a sum reads no data, but forward would save it."""
    given = arguments(node)
    if isinstance(found := _read(given, value(given["grad"])), Refusal):
        return
    if _COMBINERS[found[0].reduce] == "sum" and len(node.args) >= 3:
        data = value(given["data"])
        sizes = as_arguments(data.shape, node.prev, [given["data"]])
        how = {"dtype": data.dtype, "device": data.device}
        node.update_arg(1, given["grad"])
        node.update_arg(2, building.call(node, node, aten.full.default, sizes, 0, **how))


def _reductions(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.target is aten.segment_reduce.default]


def _read(given: dict[str, Any], result: Tensor) -> tuple[_Call, Node] | Refusal:
    reduce = {"amax": "max", "amin": "min"}.get(given["reduce"], given["reduce"])
    if reduce not in _COMBINERS:
        return Refusal(f"the reduction {reduce!r} is not supported; sum, mean, max and min are")
    if isinstance(given["initial"], Node | complex):
        return Refusal("its initial value is not a fixed real number")
    call = _Call(reduce, given["offsets"] is None, given["initial"])
    node = given["lengths"] if call.has_lengths else given["offsets"]
    data, bounds = value(given["data"]), value(node)
    if not _is_well_formed(data, bounds, given["axis"], call.has_lengths, result):
        return Refusal("its arguments are left for ATen to check")
    if not all(statically_known_true(size > 0) for size in (*data.shape, *result.shape)):
        return Refusal("it may be empty")
    return call, node


def _is_well_formed(
    data: Tensor, bounds: Tensor, axis: int, has_lengths: bool, result: Tensor
) -> bool:
    """Tracing checks next to nothing, and some releases misjudge the shape for a negative axis."""
    if not 0 < bounds.ndim <= data.ndim or axis not in (
        bounds.ndim - 1,
        bounds.ndim - 1 - data.ndim,
    ):
        return False
    *batches, count = bounds.shape
    shape = [*batches, count if has_lengths else count - 1, *data.shape[bounds.ndim :]]
    has_types = data.dtype in FLOAT_DTYPES and bounds.dtype in (torch.int64, torch.int32)
    has_shapes = same_sizes(batches, data.shape[: len(batches)]) and same_sizes(shape, result.shape)
    return has_types and has_shapes and result.dtype == data.dtype


def _forward(call: _Call, checks: bool, data: Tensor, bounds: Tensor) -> Tensor:
    if checks:
        is_valid = (bounds.amin(-1) >= 0) & (bounds.sum(-1) == data.size(bounds.ndim - 1))
        error = "segment_reduce: the lengths must not be negative, and must sum to the data's size"
        # Inductor may launch what follows before the host has raised its error.
        bounds = bounds * required(is_valid.all() if is_valid.ndim else is_valid, error)
    combiner = _COMBINERS[call.reduce]
    if combiner != "sum":
        data = materialize(data)  # Backward finds the winners by comparing these very bits.
    start = _IDENTITIES[combiner] if call.initial is None else float(call.initial)
    total = _reduce(call, data.to(accumulator_type(data.dtype)), bounds, combiner, start)
    if call.reduce == "mean":
        lengths = _along_segments(_lengths(call, bounds), total)
        total = total / (lengths if call.initial is None else lengths.clamp(min=1))
    return total.to(data.dtype)


def _backward(call: _Call, grad: Tensor, output: Tensor, data: Tensor, bounds: Tensor) -> Tensor:
    axis, wide = bounds.ndim - 1, accumulator_type(grad.dtype)
    count = grad.size(axis)
    place = torch.arange(data.size(axis), device=data.device).expand(data.shape[: axis + 1])
    # Stock's search reads whole buffers only.
    ends = bounds.cumsum(axis) if call.has_lengths else bounds.narrow(axis, 1, count).long().clone()
    segment = torch.searchsorted(ends.contiguous(), place, right=True)
    # Entries before the first segment and after the last get no gradient.
    receives = segment < count
    if not call.has_lengths:
        receives = receives & (place >= bounds.narrow(axis, 0, 1))
    receives = _along_segments(receives, data)
    index = _along_segments(segment.clamp(max=count - 1), data).expand(data.shape)

    share = grad.to(wide)
    if call.reduce == "mean":
        share = share / _along_segments(_lengths(call, bounds), grad)
    share = share.gather(axis, index)
    if _COMBINERS[call.reduce] != "sum":
        data = materialize(data)
        receives = receives & (data.isnan() | (data == output.gather(axis, index)))
        winners = _reduce(call, receives.to(wide), bounds, "sum", 0.0).gather(axis, index)
        share = torch.where(share > 0, share / winners, share)  # Ties split only these in eager.
    return torch.where(receives, share, 0).to(grad.dtype).contiguous()


def _reduce(call: _Call, data: Tensor, bounds: Tensor, combiner: str, start: float) -> Tensor:
    axis = bounds.ndim - 1
    offsets = F.pad(bounds.cumsum(axis), (1, 0)) if call.has_lengths else bounds
    return aten.segment_reduce(data, combiner, offsets=offsets, axis=axis, initial=start)


def _lengths(call: _Call, bounds: Tensor) -> Tensor:
    return bounds if call.has_lengths else bounds.diff()


def _along_segments(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.reshape(*tensor.shape, *[1] * (like.ndim - tensor.ndim))
