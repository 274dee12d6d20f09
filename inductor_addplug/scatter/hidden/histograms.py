"""`histc` and `bincount`, as scatters of ones or weights into bins."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import resolve_unbacked_bindings, statically_known_true

from ...graph.nodes import arguments, value
from ...graph.shapes import numel_hint, same_sizes
from ...graph.spelling import call_traced, spell_out
from ...hardware.targets import Gpu
from ...inductor.retarget import Lowered, retarget
from ...inductor.sizes import index_type
from ...passes.bincount_type import INTEGERS, bincount_type
from ...passes.extremes import materialize
from ...report import Refusal
from ...settings import Settings
from .host import cannot_wait, read_natural

aten = torch.ops.aten

_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
_MAY_BE_EMPTY = Refusal("it may be empty")


def take_histc(node: Node, gpu: Gpu, settings: Settings) -> Refusal | None:
    given = arguments(node)
    values, bounds = value(given["self"]), [given["min"], given["max"]]
    if values.dtype not in (*_FLOATS, *INTEGERS):
        return Refusal(f"ATen's kernel for a GPU takes no {values.dtype}")
    if not statically_known_true(values.numel() > 0):
        return _MAY_BE_EMPTY
    if any(isinstance(bound, Node) or not abs(bound) < 2**62 for bound in bounds):
        return Refusal("its range is not a fixed and modest one")
    low, high = map(_FLOATS.get(values.dtype, int), bounds)
    if values.is_floating_point() and low == high:
        return Refusal("the host must check that the data's range is finite; give min and max")
    # ATen waits for the device to find a range, and does not promise to repeat a count in floats.
    is_needed = settings.deterministic if values.is_floating_point() else low == high
    if not (is_needed or settings.takes_all):
        return Refusal("ATen counts in shared memory, and does not wait for a range that is given")
    spell_out(
        node, _histogram, given["self"], given["bins"], low, high, index_type([values.numel()])
    )
    return None


def _histogram(values: Tensor, bins: int, low: Any, high: Any, count_type: torch.dtype) -> Tensor:
    """A value on an edge must fall as in ATen, so each step rounds as it does there."""
    flat = values.flatten()
    if values.is_floating_point():
        low, high, width = float(low), float(high), float(high - low)
        # Triton divides float32 only roughly, and Inductor multiplies by a constant's reciprocal.
        # In float64 the latter is still near enough to round to the right float32.
        divisor = materialize(flat.new_full([], width)) if flat.dtype == torch.float64 else width
        place = (((flat - low) * bins).double() / divisor).to(flat.dtype)
    else:
        flat = flat.long()
        if low == high:
            low, high = flat.amin(), flat.amax()
            margin = (low == high).long()
            low, high = low - margin, high + margin
        place = torch.div((flat - low) * bins, high - low, rounding_mode="trunc")
    is_inside = (flat >= low) & (flat <= high)
    # The others add zeros, and are spread so that they do not queue up for one bin.
    elsewhere = torch.arange(flat.numel(), device=flat.device) % bins
    index = torch.where(is_inside, place.long().clamp(0, bins - 1), elsewhere)
    zeros = flat.new_zeros(bins, dtype=count_type)
    return aten.index_put(zeros, [index], is_inside.to(count_type), True).to(values.dtype)


def take_bincount(node: Node, gpu: Gpu, settings: Settings) -> Refusal | None:
    given, result = arguments(node), value(node)
    ids, weights, least = (value(given[name]) for name in ("self", "weights", "minlength"))
    fits = ids.ndim == 1 and ids.dtype in INTEGERS and statically_known_true(least >= 0)
    if weights is not None:
        fits = fits and same_sizes(weights.shape, ids.shape) and not weights.is_complex()
    if not fits or result.dtype != bincount_type(weights):
        return Refusal("its arguments are left for ATen to check")
    if not statically_known_true(ids.numel() > 0) or "unbacked_bindings" not in node.meta:
        return _MAY_BE_EMPTY
    if refusal := cannot_wait(settings):
        return refusal
    size = result.size(0)
    bins = size.node.maybe_as_int() if isinstance(size, torch.SymInt) else size
    is_only_measured = all(user.target is aten.sym_size.int for user in node.users)
    is_needed = is_only_measured or (settings.deterministic and weights is not None)
    if not (is_needed or settings.takes_all) and numel_hint(ids.shape) < gpu.costs.counted_entries:
        return Refusal("it is too small to gain")

    length = call_traced(node, _length, given["self"], given["minlength"])
    with node.graph.inserting_before(node):
        zeros = node.graph.call_function(_zeros, (length, result.dtype))
    with V.fake_mode:
        zeros.meta = node.meta | {"val": result if bins is None else result.new_empty(bins)}
    retarget(zeros, functools.partial(_lower_zeros, length))
    spell_out(node, _counts, zeros, given["self"], given["weights"])
    return None


def _length(ids: Tensor, least: Any) -> Tensor:
    """Of the result, or -1 if an id is negative. One reduction tells both."""
    ids, flag = ids.long(), torch.iinfo(torch.int64).max
    highest = torch.where(ids < 0, flag, ids).amax()
    return torch.where(highest == flag, -1, (highest + 1).clamp(min=least))


def _zeros(length: Tensor, dtype: torch.dtype) -> Tensor:
    return length.new_zeros(length.item(), dtype=dtype)


def _lower_zeros(length: Node, lowered: Lowered) -> ir.TensorBox:
    """This node defines the size in place of `bincount`, so the graph's checks of it follow."""
    node = V.graph.current_node
    (symbol,) = resolve_unbacked_bindings(
        V.graph.sizevars.shape_env, node.meta["unbacked_bindings"]
    )
    read_natural(lowered(length), symbol, "bincount only supports 1-d non-negative integral inputs")
    fake = value(node)
    shape = ir.convert_shape_to_inductor(fake.shape)
    return lowering.full(shape, 0, dtype=fake.dtype, device=fake.device)


def _counts(zeros: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
    # Inductor may launch this before the host has raised its error.
    index = ids.long().clamp(min=0).clamp(max=zeros.size(0) - 1)
    terms = zeros.new_ones([]) if weights is None else weights.to(zeros.dtype)
    return aten.index_put(zeros, [index], terms, True)
