"""Each ATen spelling of a scatter, read into a `ScatterSite`, with the checks that eager makes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._inductor import lowering
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    guard_or_true,
    statically_known_true,
)

from .. import library, report
from ..graph.nodes import (
    DTYPES,
    arguments,
    came_from,
    has_true_strides,
    is_broadcast,
    uniform_value,
    value,
    viewed,
)
from ..graph.shapes import is_empty
from ..inductor.retarget import Lowered
from ..report import Refusal
from ..scatter import bags
from ..scatter.problem import Index, ScatterSite, Tensors

aten = torch.ops.aten

_COMBINERS = {"add": "sum", "sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin"}


def is_scatter(node: Node) -> bool:
    if node.target in (aten.index_put.default, aten._unsafe_index_put.default):
        return bool(arguments(node)["accumulate"])
    return node.target in _READERS


def read(node: Node) -> ScatterSite | Refusal:
    output, given = value(node.args[0]), arguments(node)
    tensors = [value(n) for n in node.all_input_nodes if isinstance(value(n), torch.Tensor)]
    if given.get("sparse"):
        return Refusal("the gradient is sparse; sparse=False gives a dense one, which we take")
    if output.dtype not in DTYPES:
        return Refusal(f"{output.dtype} is not supported; scatter in a plain float or integer type")
    if any(tensor.device != output.device for tensor in tensors):
        return Refusal("its operands are on different devices; move the index to the data's device")
    combiner = _COMBINERS.get(given.get("reduce", "sum"))
    if combiner is None or (combiner == "mean" and output.dtype == torch.bool):
        return Refusal(
            f"the reduction {given['reduce']!r} is not supported; sum, mean, amax and amin are"
        )
    _check_dtypes(node, given)
    reduction = {"combiner": combiner, "include_self": given.get("include_self", True)}
    site = _READERS[node.target](node, given, reduction)
    if isinstance(site, ScatterSite) and site.fetches and (site.is_empty or is_empty(site.shape)):
        return Refusal("it is empty")
    return site


def _read_index_add(node: Node, given: dict[str, Any], reduction: Any) -> ScatterSite:
    axis = given["dim"] % max(value(node).ndim, 1)

    def source(lowered: Lowered) -> Any:
        rows, alpha = lowered(given["source"]), lowered(given.get("alpha", 1))
        return rows if alpha == 1 else lowering.mul(rows, alpha)

    indices = [None] * axis + [given["index"]]
    _check_source_shape(node, axis, given["index"], given["source"])
    counts = _is_uniform(given["source"]) and not isinstance(given.get("alpha"), Node)
    return _indexed_site(node, indices, source, counts=counts, **reduction)


def _read_index_put(node: Node, given: dict[str, Any], reduction: Any) -> ScatterSite | Refusal:
    indices, values = given["indices"], given["values"]
    if any(i is not None and value(i).dtype in (torch.bool, torch.uint8) for i in indices):
        return Refusal("it is indexed by a mask; add torch.where(mask, values, 0), or use integers")
    # Decomposition forgets that these reject negative indices and do not broadcast.
    strict = came_from(node, "index_add", "index_reduce")
    if strict and len(value(indices[-1]).shape) <= 1:
        _check_source_shape(node, len(indices) - 1, indices[-1], values)
    site = _indexed_site(
        node, indices, lambda lowered: lowered(values), wraps=not strict, counts=_is_uniform(values)
    )
    _check_broadcast(value(values).shape, site.iteration_shape)
    return site


def _read_masked_index_put(node: Node, given: dict[str, Any], reduction: Any) -> ScatterSite:
    """Embedding backward from torch 2.14 on. An index may be anything where the mask is off."""

    def source(lowered: Lowered) -> Any:
        return lowering.where(lowered(given["mask"]), lowered(given["values"]), 0)

    def clamp(index: Any, size: Any) -> Any:
        return lowering.minimum(lowering.maximum(index, -size), size - 1)

    return _indexed_site(node, given["indices"], source, prepare_index=clamp, wraps=True)


def _read_fetch(node: Node, given: dict[str, Any], reduction: Any) -> ScatterSite:
    # Ranks read no values; the target stands in for them.
    fetches, values = (
        ("replay", given["values"]) if "values" in given else ("ranks", given["target"])
    )
    return _indexed_site(node, [given["index"]], lambda lowered: lowered(values), fetches=fetches)


def _indexed_site(
    node: Node,
    indices: Sequence[Node | None],
    source: Callable[[Lowered], Any],
    prepare_index: Callable[[Any, Any], Any] = lambda index, size: index,
    **fields: Any,
) -> ScatterSite:
    """Advanced indexing. The iteration_shape has the shape of `base[indices]`."""
    shape = tuple(value(node.args[0]).shape) or (1,)
    indexed = {axis: index for axis, index in enumerate(indices) if index is not None}
    picked = tuple(torch.broadcast_shapes(*(value(index).shape for index in indexed.values())))
    others = [axis for axis in range(len(shape)) if axis not in indexed]
    adjacent = max(indexed) - min(indexed) == len(indexed) - 1
    start = min(indexed) if adjacent else 0
    end = start + len(picked)
    sizes = [shape[axis] for axis in others]
    claimed_base = node.args[0]

    def tensors(lowered: Lowered) -> Tensors:
        base = lowered(claimed_base)
        extents = base.get_size() or [1]
        prepared = [prepare_index(lowered(index), extents[a]) for a, index in indexed.items()]
        return Tensors(base, prepared, source(lowered))

    return ScatterSite(
        node,
        value(node.args[0] if "fetches" in fields else node),
        iteration_shape=(*sizes[:start], *picked, *sizes[start:]),
        indices=tuple(
            Index(axis, end, _identity(index, range(-len(picked), 0)))
            for axis, index in indexed.items()
        ),
        follows={axis: i if i < start else i + len(picked) for i, axis in enumerate(others)},
        column_axes=frozenset(others),
        tensors=tensors,
        base=claimed_base,
        **fields,
    )


def _read_scatter(node: Node, given: dict[str, Any], reduction: Any) -> ScatterSite:
    """`scatter_add` and its kin. The iteration_shape has the shape of the index."""
    base, index, source = given["self"], given["index"], given.get("src", given.get("value"))
    shape, iteration_shape = tuple(value(node).shape) or (1,), tuple(value(index).shape) or (1,)
    axis = given["dim"] % len(shape)
    if len(iteration_shape) != len(shape):  # eager allows this of an empty index
        iteration_shape = (0,) * len(shape)
    others = [other for other in range(len(shape)) if other != axis]
    columns = frozenset(
        other
        for other in others
        if statically_known_true(iteration_shape[other] == shape[other])
        and (other >= value(index).ndim or is_broadcast(index, other))
    )
    entry_axes = [a - len(iteration_shape) for a in range(len(iteration_shape)) if a not in columns]

    def tensors(lowered: Lowered) -> Tensors:
        values = lowered(source)
        if "value" in given:
            values = lowering.full([], values, dtype=value(node).dtype, device=value(node).device)
        return Tensors(lowered(base), [lowered(index)], values)

    return ScatterSite(
        node,
        value(node),
        iteration_shape=iteration_shape,
        indices=(Index(axis, len(iteration_shape), _identity(index, entry_axes)),),
        follows={other: other for other in others},
        column_axes=columns,
        tensors=tensors,
        base=base,
        counts=_is_uniform(source),
        **reduction,
    )


def _read_bag_backward(node: Node, given: dict[str, Any], reduction: Any) -> ScatterSite:
    by_maximum = given["mode"] == bags.MAXIMUM
    index = given["maximum_indices" if by_maximum else "indices"]
    read_tensors = bags.maximum_gradient if by_maximum else bags.sum_gradient
    return ScatterSite(
        node,
        value(node),
        iteration_shape=(
            value(given["grad"] if by_maximum else index).shape[0],
            value(node).shape[1],
        ),
        indices=(Index(0, 2, node) if by_maximum else Index(0, 1, _identity(index, [-1])),),
        follows={1: 1},
        column_axes=frozenset() if by_maximum else frozenset({1}),
        tensors=lambda lowered: read_tensors(lowered(given)),
        base=None,
        sums_in_stages=not by_maximum,
    )


_READERS: dict[Any, Callable[..., ScatterSite | Refusal]] = {
    aten.index_add.default: _read_index_add,
    aten.index_reduce.default: _read_index_add,
    aten.index_put.default: _read_index_put,
    aten._unsafe_index_put.default: _read_index_put,
    aten._unsafe_masked_index_put_accumulate.default: _read_masked_index_put,
    aten.scatter_add.default: _read_scatter,
    aten.scatter.reduce: _read_scatter,
    aten.scatter.value_reduce: _read_scatter,
    aten.scatter_reduce.two: _read_scatter,
    aten._embedding_bag_backward.default: _read_bag_backward,
    library.rank: _read_fetch,
    library.replay: _read_fetch,
}


def _check_dtypes(node: Node, given: dict[str, Any]) -> None:
    """Tracing skips these checks. Torch's own decompositions of other operators rely on that."""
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


def _check_source_shape(node: Node, axis: int, index: Node, source: Node) -> None:
    base, got = value(node), tuple(value(source).shape)
    wanted = [*base.shape] or [1]
    wanted[axis] = value(index).numel()
    if len(got or (1,)) != len(wanted) or any(map(_differ, got, wanted)):
        raise RuntimeError(
            f"index_add or index_reduce: the source must have shape {wanted} to match a tensor "
            f"of shape {list(base.shape)} and the index along dim {axis}, but has {list(got)}"
        )


def _check_broadcast(shape: Sequence[Any], iteration_shape: Sequence[Any]) -> None:
    padded = [*[1] * (len(shape) - len(iteration_shape)), *iteration_shape]
    for size, wanted in zip(reversed(shape), reversed(padded), strict=False):
        is_alike = statically_known_true(size == wanted)
        if not is_alike and not guard_or_false(size == 1) and _differ(size, wanted):
            raise RuntimeError(
                f"index_put: shape mismatch: values of shape {list(shape)} cannot be broadcast "
                f"to the indexed shape {list(iteration_shape)}"
            )


def _differ(size: Any, wanted: Any) -> bool:
    if not guard_or_true(size == wanted):
        return True
    torch._check(size == wanted)  # for sizes that depend on data
    return False


def _identity(index: Node, axes: Sequence[int]) -> Hashable:
    """Layers each take a fresh view of one index; this sees through the views."""
    tensor = value(index)
    strides = [
        0 if axis < -tensor.ndim or is_broadcast(index, axis) else tensor.stride(axis)
        for axis in axes
    ]
    return (
        viewed(index) if has_true_strides(index) else index,
        str(tensor.storage_offset()),
        str(strides),
    )


def _is_uniform(source: Any) -> bool:
    number = uniform_value(source)
    return number is not None and math.isfinite(number)
