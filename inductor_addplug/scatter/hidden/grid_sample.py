"""The backward of `grid_sample`, as a scatter of rows of channels.

Each point of the grid has a few *taps*, the pixels that it reads. A tap is an entry, which sends
the point's gradient to its pixel. The grid's gradient comes from a dot product for each tap.
Points outside the image and coordinates that are not finite are treated as by ATen on CUDA.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ... import report
from ...graph.nodes import FLOAT_DTYPES, accumulator_type, arguments, value
from ...graph.shapes import is_empty, numel_hint, size_hint
from ...graph.spelling import spell_out
from ...hardware.targets import LINE_BYTES, Gpu
from ...inductor.sizes import index_type
from ...passes.extremes import materialize
from ...report import Refusal
from ...settings import Settings
from .rows import with_dense_rows
from .weights import cubic

aten = torch.ops.aten

# These are ATen's numbers.
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)

_TAPS_ALONG_AN_AXIS = {NEAREST: 1, LINEAR: 2, CUBIC: 4}
# Taps outside the image go to rows that are then cut off. With one, atomics would queue up for it.
_SPARE_ROWS = 128


class _Sampling(NamedTuple):
    interpolation: int
    padding: int
    aligns_corners: bool


class _Taps(NamedTuple):
    """Along one axis of the image, for each point and tap."""

    place: Tensor  # a whole number, or NaN
    weight: Tensor
    slope: Tensor  # of the weight, by the grid's coordinate


def take_grid_sample(node: Node, gpu: Gpu, settings: Settings) -> Refusal | None:
    given = arguments(node)
    if node.target is aten.cudnn_grid_sampler_backward.default:
        image, sampling = given["self"], _Sampling(LINEAR, ZEROS, True)
    else:
        modes = given["interpolation_mode"], given["padding_mode"], given["align_corners"]
        image, sampling = given["input"], _Sampling(*modes)
    operands = given["grad_output"], image, given["grid"]
    grad, pixels, grid = map(value, operands)
    if grad.dtype not in FLOAT_DTYPES or not grad.dtype == pixels.dtype == grid.dtype:
        return Refusal("the image and the grid are not floats of one type")
    if is_empty([*grad.shape, *pixels.shape]):
        return Refusal("it is empty")
    # ATen's atomics do not repeat their bits, and add half precision in half precision.
    wants_image = any(user.args[1] == 0 and user.users for user in node.users)
    is_needed = settings.deterministic or (wants_image and grad.dtype.itemsize < 4)
    if not (is_needed or settings.takes_all or (wants_image and _gains(grad, pixels, gpu))):
        return Refusal("ATen's one kernel suits a small or sparse grid, and few channels")
    row_type = index_type([pixels.shape[0] * math.prod(pixels.shape[2:]) + _SPARE_ROWS])
    if not wants_image:
        report.record(node, "gathers", "only the grid needs a gradient")
    spell_out(node, _gradients, sampling, row_type, *operands)
    return None


def _gains(grad: Tensor, image: Tensor, gpu: Gpu) -> bool:
    """Whether whole rows repay the launches, and the copies into and out of rows."""
    elements, costs = numel_hint(grad.shape), gpu.costs
    is_wide = size_hint(grad.shape[1]) * grad.dtype.itemsize >= LINE_BYTES
    is_dense = elements >= costs.sampled_points_per_pixel * numel_hint(image.shape)
    return is_wide and is_dense and elements >= costs.sampled_elements


def _gradients(
    sampling: _Sampling, row_type: torch.dtype, grad: Tensor, image: Tensor, grid: Tensor
) -> tuple[Tensor, Tensor]:
    batches, channels, *sizes = image.shape
    wide, per_image = accumulator_type(image.dtype), math.prod(grid.shape[1:-1])
    points, pixels = batches * per_image, batches * math.prod(sizes)
    along = _TAPS_ALONG_AN_AXIS[sampling.interpolation]
    taps = along ** len(sizes)
    point = torch.arange(points, device=grid.device).unsqueeze(1)
    tap = torch.arange(taps, device=grid.device)

    # The grid lists the last axis first. Its range of -1 to 1 spans an extent of the image.
    margin = 1 if sampling.aligns_corners else 0
    extents = [grid.new_full([], size - margin, dtype=wide) for size in reversed(sizes)]
    positions = _positions(sampling, grid.reshape(points, len(sizes)).to(wide), extents)
    axes = [
        _taps(sampling, positions.narrow(1, axis, 1), extent, tap // along**axis % along)
        for axis, extent in enumerate(extents)
    ]
    row, is_inside = point // per_image, torch.ones_like(tap, dtype=torch.bool)
    for axis, size in zip(reversed(axes), sizes, strict=True):
        is_inside = is_inside & (axis.place >= 0) & (axis.place < size)
        row = row * size + torch.where(is_inside, axis.place, 0).long()
    row = torch.where(is_inside, row, pixels + point % _SPARE_ROWS)
    row = materialize(row.to(row_type)).flatten()
    weight = materialize(math.prod(axis.weight for axis in axes)).reshape(-1, 1)

    def rows_of(tensor: Tensor, count: Any, index: Tensor) -> Tensor:
        table = with_dense_rows(tensor.movedim(1, -1).reshape(count, channels))
        return aten.index(table, [index]).to(wide)

    incoming = rows_of(grad, points, torch.arange(points * taps, device=grid.device) // taps)
    zeros = incoming.new_zeros(pixels + _SPARE_ROWS, channels)
    sums = aten.index_put(zeros, [row], incoming * weight, True).narrow(0, 0, pixels)
    of_image = sums.to(image.dtype).view(batches, *sizes, channels).movedim(-1, 1).contiguous()
    if sampling.interpolation == NEAREST:
        return of_image, grid.new_zeros(grid.shape)

    is_inside = (row < pixels).unsqueeze(1)
    seen = rows_of(image, pixels, row.clamp(max=pixels - 1))
    if sampling.interpolation == CUBIC:  # ATen reads a zero outside, and multiplies by it.
        seen = torch.where(is_inside, seen, 0)
    dots = (incoming * seen).sum(1).view(points, taps)
    parts = []
    for axis in axes:
        terms = dots * axis.slope * math.prod(other.weight for other in axes if other is not axis)
        if sampling.interpolation == LINEAR:
            terms = torch.where(is_inside.view(points, taps), terms, 0)
        parts.append(terms.sum(1))
    return of_image, torch.stack(parts, 1).to(grid.dtype).view(grid.shape)


def _positions(sampling: _Sampling, coordinates: Tensor, extents: list[Tensor]) -> Tensor:
    """In pixels. They are stored, since kernels that round them anew may differ on the pixel."""
    axis, extent = torch.arange(len(extents), device=coordinates.device), extents[0]
    for number, other in enumerate(extents[1:], 1):
        extent = torch.where(axis == number, other, extent)
    if sampling.aligns_corners:
        return materialize((coordinates + 1) / 2 * extent)
    return materialize(((coordinates + 1) * extent - 1) / 2)


def _taps(sampling: _Sampling, position: Tensor, extent: Tensor, nth: Tensor) -> _Taps:
    if sampling.interpolation == CUBIC:
        first = position.floor()
        weight, slope = cubic(position - first - (nth - 1))
        place, _ = _padded(sampling, first + (nth - 1), extent)
        if sampling.padding != ZEROS:
            place = torch.where(place.isnan(), 0, place)
        return _Taps(place, weight, slope * extent / 2)
    position, direction = _padded(sampling, position, extent)
    if sampling.interpolation == NEAREST:
        return _Taps(position.round(), torch.ones_like(position), torch.zeros_like(position))
    first = position.floor()
    weight = torch.where(nth == 0, first + 1 - position, position - first)
    return _Taps(first + nth, weight, (2 * nth - 1) * direction * extent / 2)


def _padded(sampling: _Sampling, position: Tensor, extent: Tensor) -> tuple[Tensor, Tensor]:
    """The position that stands for this one, and its derivative. A NaN stays one."""
    direction = torch.ones_like(position)
    if sampling.padding == ZEROS:
        return position, direction
    if sampling.padding == REFLECTION:
        edge = 0.0 if sampling.aligns_corners else -0.5
        offset = position - edge
        # A remainder is exact. A quotient is not, and could miscount the reflections.
        phase = offset.abs().fmod(2 * extent)
        returns = phase >= extent
        position = torch.where(returns, 2 * extent - phase, phase) + edge
        position = torch.where(extent > 0, position, 0)
        direction = torch.where(returns == (offset < 0), direction, -direction)
    last = extent if sampling.aligns_corners else extent - 1
    is_clipped = (position <= 0) | (position >= last)
    return position.clamp(min=0).minimum(last), torch.where(is_clipped, 0, direction)
