"""The one form to which every scan is brought: `(outer, length, inner)` in memory order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..graph.nodes import accumulator_type
from ..graph.shapes import memory_order, numel_hint, size_hint


@dataclass(frozen=True)
class ScanProblem:
    """All that a plan needs. Sizes are those of this compilation, and may change later."""

    outer: int
    length: int
    inner: int
    itemsize: int  # of the widest input or output
    words: int = 1  # 32-bit words of running state for each lane
    reads_along: bool = False  # the steps of an input are neighbours in memory
    reads_across: bool = False  # the lanes of an input are
    order_sensitive: bool = True  # the result depends on how the steps are grouped
    beside_reduction: bool = False  # stock could do it in one kernel with a reduction

    @property
    def lanes(self) -> int:
        return self.outer * self.inner


@dataclass(frozen=True)
class ScanSite:
    node: Node
    inputs: tuple[torch.Tensor, ...]
    outputs: tuple[torch.Tensor, ...]  # those that are used
    axis: int
    reverse: bool  # its result is flipped back, so it is best run from the far end
    beside_reduction: bool
    extra_words: int

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.outputs[0].shape)

    @property
    def order(self) -> tuple[int, ...]:
        return memory_order(self.outputs[0])

    @property
    def geometry(self) -> tuple[Any, ...]:
        """Equal for scans that can share a launch."""
        return str(self.shape), self.axis, self.order, self.reverse


def problem_of(sites: Sequence[ScanSite]) -> ScanProblem:
    """The problem of running these scans, which have one geometry, together."""
    shape, order, axis = sites[0].shape, sites[0].order, sites[0].axis
    place = order.index(axis)
    inputs = [tensor for site in sites for tensor in site.inputs]
    dtypes = [tensor.dtype for site in sites for tensor in site.outputs]
    long_axes = [a for a in order if size_hint(shape[a]) > 1]
    fastest = {a for tensor in inputs for a in long_axes if size_hint(tensor.stride(a)) == 1}
    return ScanProblem(
        outer=numel_hint(shape[a] for a in order[:place]),
        length=size_hint(shape[axis]),
        inner=numel_hint(shape[a] for a in order[place + 1 :]),
        itemsize=max(dtype.itemsize for dtype in dtypes),
        words=sum(accumulator_type(dtype).itemsize // 4 for dtype in dtypes)
        + sum(site.extra_words for site in sites),
        reads_along=axis in fastest,
        reads_across=bool(fastest - {axis}),
        order_sensitive=any(dtype.is_floating_point for dtype in dtypes),
        beside_reduction=any(site.beside_reduction for site in sites),
    )
