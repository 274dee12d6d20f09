"""The checks that eager makes of a scatter's arguments, and that tracing skips."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    free_unbacked_symbols,
    guard_or_false,
    guard_or_true,
    statically_known_true,
)

from .. import report
from ..graph.guards import bounded_symbols
from ..graph.nodes import came_from, value
from ..graph.shapes import size_hint
from .scatter import SizePairs

aten = torch.ops.aten


def check_dtypes(node: Node, given: dict[str, Any]) -> None:
    """Only where the user called the scatter: torch's decompositions of others mix types."""
    op = report.op_name(node)
    if op not in ("index_add", "index_reduce", "index_put"):
        return
    wanted = value(node).dtype
    masks = (torch.bool, torch.uint8) if op == "index_put" else ()
    index_types = (torch.int64, torch.int32, *masks)
    for index in filter(None, given.get("indices", [given.get("index")])):
        if value(index).dtype not in index_types:
            raise IndexError(f"{op}: an index must be int64 or int32, but is {value(index).dtype}")
    source = next(given[name] for name in ("source", "values", "src") if name in given)
    if source.target is aten.mul.Tensor and came_from(source, "index_add"):
        source = source.args[0]  # The decomposition has multiplied it by `alpha`.
    if value(source).dtype != wanted:
        raise RuntimeError(
            f"{op}: the values must have the target's dtype, {wanted}, "
            f"but have {value(source).dtype}"
        )


def check_source_shape(node: Node, axis: int, index: Node, source: Node) -> SizePairs:
    """Returns the sizes that are still to be compared at each call, as does `check_broadcast`."""
    base, got = value(node), tuple(value(source).shape)
    wanted = [*base.shape] or [1]
    wanted[axis] = value(index).numel()
    if len(got or (1,)) != len(wanted) or any(map(_differ, got, wanted)):
        raise RuntimeError(
            f"index_add or index_reduce: the source must have shape {wanted} to match a tensor "
            f"of shape {list(base.shape)} and the index along dim {axis}, but has {list(got)}"
        )
    return tuple(pair for pair in zip(got, wanted, strict=False) if _is_unguardable(*pair))


def broadcasts_within_bounds(shape: Sequence[Any]) -> bool:
    """Whether a size is 1 now, but not throughout the bounds that the user gave."""
    return any(_is_unguardable(size, 1) and size_hint(size) == 1 for size in shape)


def check_broadcast(shape: Sequence[Any], iteration_shape: Sequence[Any]) -> SizePairs:
    padded = [*[1] * (len(shape) - len(iteration_shape)), *iteration_shape]
    pairs = [
        (size, wanted)
        for size, wanted in zip(reversed(shape), reversed(padded), strict=False)
        if not statically_known_true(size == wanted) and not guard_or_false(size == 1)
    ]
    if any(_differ(*pair) for pair in pairs):
        raise RuntimeError(
            f"index_put: shape mismatch: values of shape {list(shape)} cannot be broadcast "
            f"to the indexed shape {list(iteration_shape)}"
        )
    return tuple(pair for pair in pairs if _is_unguardable(*pair))


def _differ(size: Any, wanted: Any) -> bool:
    if _is_unguardable(size, wanted):
        return size_hint(size) != size_hint(wanted)
    if not guard_or_true(size == wanted):
        return True
    torch._check(size == wanted)  # A size that depends on data is checked at run time.
    return False


def _is_unguardable(size: Any, wanted: Any) -> bool:
    """Whether a guard on their equality might narrow the bounds that the user gave a size."""
    is_open = not statically_known_true(size == wanted) and not free_unbacked_symbols(size - wanted)
    return is_open and bool(free_symbols(size - wanted) & bounded_symbols())
