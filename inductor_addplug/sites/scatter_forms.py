"""Each ATen form of a scatter, read into a `ScatterSite`."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ..graph.guards import stays_equal
from ..graph.layouts import full_operands, is_strided
from ..graph.laziness import fused_gathers, is_beside_reduction, is_expanding, stored_operands
from ..graph.nodes import (
    DTYPES,
    FLOAT_DTYPES,
    arguments,
    came_from,
    has_true_strides,
    is_broadcast,
    is_pointwise,
    readers,
    uniform_value,
    value,
    viewed,
)
from ..graph.shapes import is_empty, same_sizes
from ..report import Refusal
from .scatter import Index, ScatterSite
from .scatter_checks import (
    broadcasts_within_bounds,
    check_broadcast,
    check_dtypes,
    check_source_shape,
)
from .sortedness import is_sorted

Arguments = dict[str, Any]
Read = ScatterSite | Refusal

BAG_SUM, BAG_MEAN, BAG_MAXIMUM = range(3)  # ATen's numbers for the modes of `embedding_bag`
_COMBINERS = {"add": "sum", "sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin"}


def _reader(read_form: Callable[[Node, Arguments], Read]) -> Callable[[Node], Read]:
    """Adds what all forms share: the refusals, the checks of types, and the reduction."""

    @functools.wraps(read_form)
    def read(node: Node) -> Read:
        first, given = value(node.args[0]), arguments(node)
        tensors = [t for t in map(value, node.all_input_nodes) if isinstance(t, torch.Tensor)]
        if given.get("sparse"):
            return Refusal("the gradient is sparse; sparse=False gives a dense one, which we take")
        if first.dtype not in DTYPES:
            return Refusal(
                f"{first.dtype} is not supported; scatter in a plain float or integer type"
            )
        if any(tensor.device != first.device for tensor in tensors):
            return Refusal(
                "its operands are on different devices; move the index to the data's device"
            )
        combiner = _COMBINERS.get(given.get("reduce", "sum"))
        if combiner is None or (combiner == "mean" and first.dtype == torch.bool):
            name = given["reduce"]
            return Refusal(f"the reduction {name!r} is not supported; sum, mean, amax and amin are")
        check_dtypes(node, given)
        if isinstance(site := read_form(node, given), Refusal):
            return site
        number = None if isinstance(site.alpha, Node) else uniform_value(site.source)
        source = site.source if isinstance(site.source, Node) else None
        return replace(
            site,
            combiner=combiner,
            include_self=given.get("include_self", True),
            is_uniform=number is not None and math.isfinite(number),
            gathers=_gathers_rows(site),
            streams=len(stored_operands(source)) if source else 0,
            strided=_strided_operands(site),
            beside_reduction=source is not None and is_beside_reduction(node, source),
            has_consumer=any(map(is_pointwise, readers(node))),
            is_sorted=site.is_flat and is_sorted(site.indices[0].node, not site.wraps),
        )

    return read


@_reader
def read_index_add(node: Node, given: Arguments) -> Read:
    axis = given["dim"] % max(value(node).ndim, 1)
    unchecked = check_source_shape(node, axis, given["index"], given["source"])
    indices = [None] * axis + [given["index"]]
    alpha = given.get("alpha", 1)
    return indexed_site(node, indices, given["source"], alpha=alpha, unchecked=unchecked)


def accumulates(index_put: Node) -> bool:
    return bool(arguments(index_put)["accumulate"])


@_reader
def read_index_put(node: Node, given: Arguments) -> Read:
    indices, values = given["indices"], given["values"]
    if any(i is not None and value(i).dtype in (torch.bool, torch.uint8) for i in indices):
        return Refusal("it is indexed by a mask; add torch.where(mask, values, 0), or use integers")
    # Decomposition forgets that these reject negative indices and do not broadcast.
    strict = came_from(node, "index_add", "index_reduce")
    site = indexed_site(node, indices, values, wraps=not strict)
    if strict and len(value(indices[-1]).shape) <= 1:
        unchecked = check_source_shape(node, len(indices) - 1, indices[-1], values)
    elif broadcasts_within_bounds(value(values).shape):
        return Refusal("its values broadcast only in part of a size's bounds; narrow the bounds")
    else:
        unchecked = check_broadcast(value(values).shape, site.iteration_shape)
    return replace(site, unchecked=unchecked)


@_reader
def read_fetch_add(node: Node, given: Arguments) -> Read:
    # Ranks read no values, so the target stands in for them.
    fetches = "replay" if "values" in given else "ranks"
    site = indexed_site(
        node, [given["index"]], given.get("values", given["target"]), fetches=fetches
    )
    return Refusal("it is empty") if site.is_empty or is_empty(site.shape) else site


def indexed_site(
    node: Node, indices: Sequence[Node | None], source: Node, **fields: Any
) -> ScatterSite:
    """Advanced indexing into the first argument. The space has the shape of `base[indices]`."""
    base = node.args[0]
    shape = tuple(value(base).shape) or (1,)
    indexed = {axis: index for axis, index in enumerate(indices) if index is not None}
    picked = tuple(torch.broadcast_shapes(*(value(index).shape for index in indexed.values())))
    others = [axis for axis in range(len(shape)) if axis not in indexed]
    adjacent = max(indexed) - min(indexed) == len(indexed) - 1
    start = min(indexed) if adjacent else 0
    sizes = [shape[axis] for axis in others]
    return ScatterSite(
        node,
        value(base if "fetches" in fields else node),
        iteration_shape=(*sizes[:start], *picked, *sizes[start:]),
        indices=tuple(
            Index(index, axis, start + len(picked), identity_of(index, range(-len(picked), 0)))
            for axis, index in indexed.items()
        ),
        follows={axis: i if i < start else i + len(picked) for i, axis in enumerate(others)},
        column_axes=frozenset(others),
        base=base,
        source=source,
        **fields,
    )


@_reader
def read_scatter(node: Node, given: Arguments) -> Read:
    """`scatter_add` and its kin. The iteration space has the shape of the index."""
    index = given["index"]
    shape, space = tuple(value(node).shape) or (1,), tuple(value(index).shape) or (1,)
    axis = given["dim"] % len(shape)
    if len(space) != len(shape):  # Eager allows this of an empty index.
        space = (0,) * len(shape)
    others = [other for other in range(len(shape)) if other != axis]
    # The index may be narrower than the target, so their widths can have symbols of their own.
    columns = frozenset(
        other
        for other in others
        if (other >= value(index).ndim or is_broadcast(index, other))
        and stays_equal(space[other], shape[other])
    )
    entry_axes = [a - len(space) for a in range(len(space)) if a not in columns]
    return ScatterSite(
        node,
        value(node),
        iteration_shape=space,
        indices=(Index(index, axis, len(space), identity_of(index, entry_axes)),),
        follows={other: other for other in others},
        column_axes=columns,
        base=given["self"],
        source=given.get("src", given.get("value")),
    )


def read_bag(node: Node) -> Read:
    """The forward of `embedding_bag`, which scatters each looked-up row into its bag."""
    given, output = arguments(node), value(node)[0]
    table, indices = value(given["weight"]), value(given["indices"])
    if given["mode"] == BAG_MAXIMUM or given["padding_idx"] >= 0:
        return Refusal("only sums and means with no padding_idx are supported")
    if output.dtype not in FLOAT_DTYPES or indices.ndim != 1:
        return Refusal(f"{output.dtype} rows with {indices.ndim}-D indices are not supported")
    if is_empty([*table.shape, *indices.shape, *output.shape]):
        return Refusal("it is empty")
    return ScatterSite(
        node,
        output,
        iteration_shape=(indices.shape[0], output.shape[1]),
        indices=(Index(given["offsets"], 0, 1, node),),
        follows={1: 1},
        column_axes=frozenset({1}),
        bag=given,
        combiner="mean" if given["mode"] == BAG_MEAN else "sum",
        include_self=False,
    )


@_reader
def read_bag_backward(node: Node, given: Arguments) -> Read:
    width = value(node).shape[1]
    fields: dict[str, Any] = {"follows": {1: 1}, "bag": given}
    if given["mode"] == BAG_MAXIMUM:  # Each column of each bag has a row of its own.
        space, index = (value(given["grad"]).shape[0], width), given["maximum_indices"]
        indices = (Index(index, 0, 2, node),)
        fields["clamps"] = True  # On CUDA the winner of an empty bag is -1.
        return ScatterSite(node, value(node), space, indices, column_axes=frozenset(), **fields)
    index = given["indices"]
    space, indices = (value(index).shape[0], width), (Index(index, 0, 1, identity_of(index, [-1])),)
    fields |= {"column_axes": frozenset({1}), "sums_in_stages": True}
    return ScatterSite(node, value(node), space, indices, **fields)


def _gathers_rows(site: ScatterSite) -> bool:
    gathers = filter(is_expanding, fused_gathers([site.node]))
    return any(same_sizes(value(gather).shape, site.iteration_shape) for gather in gathers)


def _strided_operands(site: ScatterSite) -> int:
    shape = getattr(value(site.source), "shape", ())
    if not isinstance(site.source, Node) or len(shape) != len(site.iteration_shape):
        return 0
    axes = [site.follows[axis] for axis in site.columns]
    return sum(is_strided(operand, axes) for operand in full_operands(site.source))


def identity_of(index: Node, axes: Sequence[int]) -> Hashable:
    """Layers each take a fresh view of one index, and this sees through the views."""
    tensor = value(index)
    strides = [
        0 if axis < -tensor.ndim or is_broadcast(index, axis) else tensor.stride(axis)
        for axis in axes
    ]
    maker = viewed(index) if has_true_strides(index) else index
    return maker, str(tensor.storage_offset()), str(strides)
