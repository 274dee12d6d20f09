"""The one form to which every scan is brought: `(outer, length, inner)` in memory order."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..graph.layouts import full_operands
from ..graph.nodes import accumulator_type, value
from ..graph.shapes import numel_hint, size_hint
from ..sites.scan import ScanSite


@dataclass(frozen=True)
class ScanProblem:
    """All that a plan needs. Sizes are those of this compilation, and may change later."""

    outer: int
    length: int
    inner: int
    itemsize: int  # of the widest input or output
    words: int = 1  # The running state of one lane takes so many 32-bit words.
    steps_contiguous: bool = False  # Some input has stride 1 along the scan.
    lanes_contiguous: bool = False  # Some input has stride 1 across lanes.
    is_strided: bool = False  # Some input runs neither along the scan nor across the nearest lanes.
    order_sensitive: bool = True  # The result depends on how the steps are grouped.
    is_costly: bool = False  # Each step takes an exponential and a logarithm.
    beside_reduction: bool = False  # Stock could run it in one kernel with a reduction.
    innermost: int = 1  # the size of the fastest axis of `inner`
    fixed_length: bool = True
    fixed_lanes: bool = True

    @property
    def lanes(self) -> int:
        return self.outer * self.inner

    @property
    def elements(self) -> int:
        return self.lanes * self.length


def problem_of(sites: Sequence[ScanSite]) -> ScanProblem:
    """The problem of running these scans, which have one geometry, together."""
    shape, order, axis = sites[0].shape, sites[0].order, sites[0].axis
    place = order.index(axis)
    operands = [operand for site in sites for operand in site.operands]
    inputs = [tensor for one in operands for tensor in full_operands(one) or [value(one)]]
    dtypes = [tensor.dtype for site in sites for tensor in site.outputs]
    long_axes = [a for a in order if size_hint(shape[a]) > 1]
    fastest = {a for tensor in inputs for a in long_axes if size_hint(tensor.stride(a)) == 1}
    nearest_lane = [a for a in long_axes if a != axis][-1:]
    return ScanProblem(
        outer=numel_hint(shape[a] for a in order[:place]),
        length=size_hint(shape[axis]),
        inner=numel_hint(shape[a] for a in order[place + 1 :]),
        itemsize=max(dtype.itemsize for dtype in dtypes),
        innermost=numel_hint(shape[a] for a in long_axes[-1:] if a != axis),
        words=sum(accumulator_type(dtype).itemsize // 4 for dtype in dtypes)
        + sum(site.helper_count for site in sites),
        steps_contiguous=axis in fastest,
        lanes_contiguous=bool(fastest - {axis}),
        is_strided=bool(fastest - {axis, *nearest_lane}),
        order_sensitive=any(dtype.is_floating_point for dtype in dtypes),
        is_costly=any(site.combiner == "logsumexp" for site in sites),
        beside_reduction=any(site.beside_reduction for site in sites),
        fixed_length=isinstance(shape[axis], int),
        fixed_lanes=all(isinstance(shape[a], int) for a in order if a != axis),
    )
