"""The backward of `interpolate` and of adaptive average pooling, whose indices follow from sizes.

Both work on each axis apart. So along one axis after another, each pixel of the input gathers from
the few pixels of the output that read it. That needs no sort and no atomic.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import lowering
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import report
from ...graph.guards import is_below
from ...graph.nodes import FLOAT_DTYPES, accumulator_type, arguments, value
from ...graph.shapes import laid_out_like, numel_hint
from ...graph.spelling import spell_out
from ...hardware.targets import Gpu
from ...report import Refusal
from ...settings import Settings
from .weights import cubic
from .windows import window_sums

aten = torch.ops.aten

# Up to this length, a position in float32 is off by less than `_MARGIN` pixels.
_LONGEST_AXIS, _MARGIN = 2**19, 0.25
# A pixel of the output reads those of the input that lie within this distance.
_RADII = {"nearest": 0.5, "nearest-exact": 0.5, "linear": 1, "cubic": 2}
_REASON = "each pixel gathers its own entries, one axis after another"


class _Window(NamedTuple):
    """For each pixel of the input, a run of places in the output that holds all which read it."""

    first: Tensor
    place: Tensor
    reads: Tensor
    weight: Tensor


def obstacle_to_gathering(
    result: Tensor, image: Tensor, rank: int, is_needed: bool, gpu: Gpu, settings: Settings
) -> Refusal | None:
    if result.dtype not in FLOAT_DTYPES:
        return Refusal(f"{result.dtype} is not supported")
    if not all(statically_known_true(size > 0) for size in (*result.shape, *image.shape)):
        return Refusal("it may be empty")
    is_large = (
        max(numel_hint(result.shape), numel_hint(image.shape)) >= gpu.costs.resampled_elements
    )
    if not (is_large or is_needed or settings.deterministic or settings.takes_all):
        return Refusal("it is too small to gain")
    if not all(
        is_below(size, _LONGEST_AXIS) for size in (*result.shape[-rank:], *image.shape[-rank:])
    ):
        return Refusal("an axis may be too long for positions in float32")
    return None


def take_pooling_backward(node: Node, gpu: Gpu, settings: Settings) -> Refusal | None:
    grad, image = map(value, node.args)
    rank = 2 if node.target is aten._adaptive_avg_pool2d_backward.default else 3
    shrinks = all(statically_known_true(grad.size(~a) <= image.size(~a)) for a in range(rank))
    if shrinks and node.target in lowering.lowerings and node.target not in lowering.fallbacks:
        return Refusal("this release of Inductor gathers it itself")
    # ATen's atomics add half precision in half precision.
    if refusal := obstacle_to_gathering(grad, image, rank, grad.dtype.itemsize < 4, gpu, settings):
        return refusal

    def gradient(grad: Tensor, image: Tensor) -> Tensor:
        result = gathered(grad, image.shape[-rank:], "area", [0.0] * rank, False)
        return laid_out_like(result, value(node))

    report.record(node, "gathers", _REASON)
    spell_out(node, gradient, *node.args)
    return None


def take_interpolate_backward(node: Node, gpu: Gpu, settings: Settings) -> None:
    """`interpolation.py` has decided already."""
    given = arguments(node)

    def gradient(grad: Tensor, *sizes: Any) -> Tensor:
        return gathered(grad, sizes, given["mode"], given["factors"], given["aligns_corners"])

    report.record(node, "gathers", _REASON)
    spell_out(node, gradient, given["grad"], *given["sizes"])


def gathered(
    grad: Tensor, sizes: Sequence[Any], mode: str, factors: Sequence[float], aligns_corners: bool
) -> Tensor:
    """The gradient of an input with these last sizes. A factor of 0 follows from the sizes."""
    sums, wide = grad, accumulator_type(grad.dtype)
    # The outermost axis goes first, so that the largest pass reads whole lines.
    for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), grad.ndim - len(sizes)):
        pixel = torch.arange(size, device=grad.device)
        if mode == "area":
            window = _pooled(pixel, grad.size(axis), wide)
        else:
            window = _interpolated(pixel, grad.size(axis), wide, mode, factor, aligns_corners)
        first, place, reads, weight = window
        weight = torch.where(reads & (place < grad.size(axis)), weight, math.nan)
        sums = window_sums(sums, axis, torch.where(place < first, first.to(wide), weight))
    return sums.to(grad.dtype)


def _places(first: Tensor, window: Any) -> Tensor:
    """A row for each place in the window, after one in which the table has the start."""
    return first + (torch.arange(window + 1, device=first.device).unsqueeze(1) - 1)


def _pooled(pixel: Tensor, outputs: Any, dtype: torch.dtype) -> _Window:
    inputs = pixel.size(0)
    first = pixel * outputs // inputs
    place = _places(first, outputs // inputs + 2)
    begin, end = place * inputs // outputs, ((place + 1) * inputs + outputs - 1) // outputs
    return _Window(first, place, begin <= pixel, (end - begin).to(dtype).reciprocal())


def _interpolated(
    pixel: Tensor, outputs: Any, dtype: torch.dtype, mode: str, factor: float, aligns_corners: bool
) -> _Window:
    """The positions are rounded as forward rounds them."""
    inputs, radius = pixel.size(0), _RADII[mode]
    # So many pixels of the output stand for so many of the input.
    if aligns_corners:
        many, few = outputs - 1, torch.sym_max(inputs - 1, 1)
    else:
        many, few = (factor, 1) if factor else (outputs, inputs)
    if isinstance(many, torch.SymInt) or isinstance(few, torch.SymInt):
        window = int(2 * radius) * many // few + 2
    else:
        window = math.ceil(2 * radius * many / few + 2 * _MARGIN)
    if isinstance(window, int) and isinstance(outputs, int):
        window = min(window, outputs)
    many, few = (pixel.new_full([], number, dtype=torch.float64) for number in (many, few))

    is_centred = mode != "nearest" and not aligns_corners
    shift = 0.5 if is_centred else 0.0
    lowest = pixel if mode.startswith("nearest") else pixel + (shift - radius)
    first = (lowest.double() * many / few - shift - _MARGIN).ceil().long().clamp(min=0)
    place = _places(first, window)

    step = (inputs - 1) / many.clamp(min=1) if aligns_corners else few / many
    if mode.startswith("nearest"):
        source = ((place.float() + shift) * step.float()).long().clamp(max=inputs - 1)
        return _Window(first, place, source == pixel, torch.ones_like(place, dtype=dtype))
    position = (place.to(dtype) + shift) * step.to(dtype) - shift
    if mode == "linear":
        position = position.clamp(min=0)
    below = position.floor()
    reads, weight = torch.zeros_like(place, dtype=torch.bool), torch.zeros_like(position)
    for nth in range(1 - int(radius), 1 + int(radius)):
        is_tap = (below.long() + nth).clamp(min=0).clamp(max=inputs - 1) == pixel
        offset = position - below - nth
        share = 1 - offset.abs() if mode == "linear" else cubic(offset)[0]
        reads, weight = reads | is_tap, weight + torch.where(is_tap, share, 0)
    return _Window(first, place, reads, weight)
