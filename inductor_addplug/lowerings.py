"""The table from each ATen operator that we take to its reader, and to its lowering on a GPU.

`npu_backend.py` uses the same readers, and has lowerings of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.fx import Node

from . import library, scan, scatter
from .graph.nodes import arguments
from .hardware.targets import Gpu
from .passes import embedding_backward
from .report import Refusal
from .scatter import hidden
from .settings import Settings
from .sites import add as adds
from .sites import scan as scans
from .sites import scatter_forms as scatters

aten = torch.ops.aten

# It is given all its sites in a graph at once, so that they can share sorts and launches.
Claim = Callable[[Sequence[Any], Gpu, Settings], None]


class Form(NamedTuple):
    family: str
    read: Callable[[Node], Any]  # It returns a site, or a `Refusal`.
    claim: Claim | None
    when: Callable[[Node], bool] = lambda node: True


def _scatter(read: Callable[[Node], Any], claim: Claim = scatter.claim, **when: Any) -> Form:
    return Form("scatter", read, claim, **when)


_SCAN = Form("scan", scans.read, scan.claim)
# An add waits for stock's fusion, and its kernel then comes to `add.pointwise_launch`.
_ADD = Form("add", adds.read, None, when=adds.is_add)

FORMS: dict[Any, Form] = {
    aten.index_add.default: _scatter(scatters.read_index_add),
    aten.index_reduce.default: _scatter(scatters.read_index_add),
    aten.index_put.default: _scatter(scatters.read_index_put, when=scatters.accumulates),
    aten._unsafe_index_put.default: _scatter(scatters.read_index_put, when=scatters.accumulates),
    aten.scatter_add.default: _scatter(scatters.read_scatter),
    aten.scatter.reduce: _scatter(scatters.read_scatter),
    aten.scatter.value_reduce: _scatter(scatters.read_scatter),
    aten.scatter_reduce.two: _scatter(scatters.read_scatter),
    library.rank: _scatter(scatters.read_fetch_add),
    library.replay: _scatter(scatters.read_fetch_add),
    aten._embedding_bag_backward.default: _scatter(scatters.read_bag_backward),
    aten._embedding_bag.default: _scatter(scatters.read_bag, scatter.claim_bags),
    aten._embedding_bag_forward_only.default: _scatter(scatters.read_bag, scatter.claim_bags),
    aten.cumsum.default: _SCAN,
    aten.cumprod.default: _SCAN,
    aten.logcumsumexp.default: _SCAN,
    aten.cummax.default: _SCAN,
    aten.cummin.default: _SCAN,
    associative_scan_op: _SCAN,
    library.scan: _SCAN,
    aten.add.Tensor: _ADD,
    aten.add.Scalar: _ADD,
}

# These scatters are first rewritten into `index_put`.
REWRITES: dict[Any, Callable[..., Sequence[Node]]] = {
    aten.embedding_dense_backward.default: embedding_backward.rewrite_dense_backward,
    aten._unsafe_masked_index_put_accumulate.default: embedding_backward.rewrite_masked_put,
}

# These are scatters under other names. On a GPU they are spelt out before anything is claimed.
HIDDEN: dict[Any, Callable[[Node, Gpu, Settings], Refusal | None]] = {
    aten.grid_sampler_2d_backward.default: hidden.take_grid_sample,
    aten.grid_sampler_3d_backward.default: hidden.take_grid_sample,
    aten.cudnn_grid_sampler_backward.default: hidden.take_grid_sample,
    aten.histc.default: hidden.take_histc,
    aten.bincount.default: hidden.take_bincount,
    aten.segment_reduce.default: hidden.take_segment_reduce,
    aten._segment_reduce_backward.default: hidden.take_segment_backward,
    aten._adaptive_avg_pool2d_backward.default: hidden.take_pooling_backward,
    aten._adaptive_avg_pool3d_backward.default: hidden.take_pooling_backward,
    hidden.interpolate_backward: hidden.take_interpolate_backward,
}


def form_of(node: Node) -> Form | None:
    form = FORMS.get(node.target)
    return form if form and form.when(node) else None


def family_of(node: Node) -> str | None:
    if node.target in REWRITES:
        return "scatter"
    return form.family if (form := form_of(node)) else None


def rewrite(node: Node) -> Sequence[Node]:
    """The nodes that stand for this one, each of which has a form."""
    rule = REWRITES.get(node.target)
    return rule(node, **arguments(node)) if rule else [node]
