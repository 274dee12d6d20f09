"""Every row by name, and the sections of the report that show them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cases
import libraries
import models
from inputs import NODES, Case, Inputs
from table import WALL
from torch import bfloat16, float32


@dataclass(frozen=True)
class Row:
    make: Callable[[Inputs], Case]
    deterministic: bool = False
    compiles_as: str | None = None  # another row, from which this one differs only in its data
    is_model: bool = False


@dataclass(frozen=True)
class Section:
    part: str
    title: str
    modes: list[str]
    rows: list[str]
    axis: str = ""  # a sweep's quantity,
    points: dict[str, float] = field(default_factory=dict)  # and its value in each row


def _row(maker: Callable[..., Case], *args: Any, **kwargs: Any) -> Row:
    return Row(lambda make: maker(make, *args, **kwargs))


_GRAPH, _HALF_GRAPH = "graph, width 128", "graph, width 128, bf16"
_COLUMNS, _ROW_ADD = "cumsum, columns", "add, one value a row, bf16"

_PLAIN = {
    "add, dense, bf16": _row(cases.add, (8192, 8192), (8192, 8192)),
    "add, odd size, bf16": _row(cases.add, (8191, 8191), (8191, 8191)),
    _ROW_ADD: _row(cases.add, (2047, 50_257), (2047, 1)),
    "graph, width 16": _row(cases.graph, 16),
    _GRAPH: _row(cases.graph, 128),
    _HALF_GRAPH: _row(cases.graph, 128, bfloat16),
    f"deterministic {_GRAPH}": Row(partial(cases.graph, width=128), deterministic=True),
    "index_add, 1M x 128": _row(cases.sum_rows, 50_000, 2**20, 128),
    "index_add, 1M x 128, bf16": _row(cases.sum_rows, 50_000, 2**20, 128, dtype=bfloat16),
    "histogram, 16M into 256": _row(cases.sum_rows, 256, 2**24),
    _COLUMNS: _row(cases.running_sum, 0, 8192, 4096),
    "cumsum, time axis, bf16": _row(cases.running_sum, 1, 8, 4096, 1024, dtype=bfloat16),
    "cumsum, rows": _row(cases.running_sum, 1, 4096, 8192),
    "cumsum, flat": _row(cases.running_sum, 0, 2**26),
}

_OURS = {
    "ops.add, axis=1, bf16": Row(cases.add_at_axis),
    "ops.row_expand_add, block, bf16": Row(cases.add_block),
    "ops.fetch_add, 256K tokens, 64 experts": _row(cases.slots, 64, 2**18),
    **{
        f"ops.scan, dim {dim}, {form}": _row(cases.scan, dim, form)
        for dim in (1, 2)
        for form in ("plain", "starts", "exclusive", "reverse")
    },
    "ops.linear_recurrence, (8, 4096, 768), dim 1": _row(cases.recurrence, 1, 8, 4096, 768),
    "ops.linear_recurrence, (8, 768, 4096), dim 2": _row(cases.recurrence, 2, 8, 768, 4096),
}

_GCN = partial(models.graph_network, layer=models.Convolution)
_BUILDS = {
    "GAT": partial(models.graph_network, layer=models.EdgeAttention),
    "GCN": _GCN,
    "GCN, bf16": _GCN,
    "deterministic GCN": _GCN,
    "GraphSAGE": partial(models.graph_network, layer=models.NeighbourMean),
    "DLRM": models.recommender,
    "gated recurrence": partial(
        models.sequence_model, block=models.GatedRecurrence, batch=32, length=1024
    ),
    "transformer, bf16": partial(
        models.sequence_model, block=models.Attention, batch=64, length=512
    ),
}


def _models(phase: str) -> dict[str, Row]:
    return {
        f"{name}, {phase}": Row(
            partial(
                models.step_of,
                build=build,
                dtype=bfloat16 if name.endswith("bf16") else float32,
                training=phase == "training",
            ),
            deterministic=name.startswith("deterministic"),
            is_model=True,
        )
        for name, build in _BUILDS.items()
    }


def _library(
    build: Callable[[Inputs], models.Built],
    dtype: Any = float32,
    training: bool = True,
    dynamic: bool = False,
) -> Row:
    make = partial(models.step_of, build=build, dtype=dtype, training=training, dynamic=dynamic)
    return Row(make, is_model=True)


_TRAINING, _INFERENCE = _models("training"), _models("inference")
# Mamba trains on short sequences, since stock's gradient of its scan is quadratic in the length.
_LIBRARY_TRAINING = {
    "PyG GCN, whole graph, training": _library(libraries.gcn),
    "PyG GATv2, whole graph, training": _library(libraries.gatv2),
    "PyG GraphSAGE, sampled batch, training": _library(libraries.sampled_sage, dynamic=True),
    "PyG GINE, molecules, training": _library(libraries.molecules, dynamic=True),
    "HF Mamba, 128 steps, bf16, training": _library(
        partial(libraries.mamba, batch=2, length=128), bfloat16
    ),
    "HF deformable attention, training": _library(libraries.deformable_attention),
}
_LIBRARY_INFERENCE = {
    "PyG GATv2, whole graph, inference": _library(libraries.gatv2, training=False),
    "HF Mamba, 2,048 steps, bf16, inference": _library(
        partial(libraries.mamba, batch=4, length=2048), bfloat16, training=False
    ),
}
LIBRARY_ROWS = _LIBRARY_TRAINING | _LIBRARY_INFERENCE
ROWS = _PLAIN | _OURS | _TRAINING | _INFERENCE | LIBRARY_ROWS

_PEERS = ["eager", "stock", "max-autotune", "addplug"]
_RIVALS = ["stock", "addplug", WALL]
_WITH_COPY = ["copy", *_PEERS]
_WITH_CUSPARSE = [*_WITH_COPY, "cusparse"]

Point = tuple[float, str, Row]


def _sweep(part: str, title: str, axis: str, modes: list[str], points: Iterable[Point]) -> Section:
    """Adds the rows that are new. A point that has a row already is measured once."""
    values = {}
    for value, name, row in points:
        ROWS.setdefault(name, row)
        values[name] = value
    return Section(part, title, modes, list(values), axis, values)


def _sizes(usual: str, modes: list[str], scaled: Callable[[float], Row]) -> Section:
    points = [(s, usual if s == 1 else f"{usual}, size x {s}", scaled(s)) for s in _SCALES]
    return _sweep("size", f"Size: {usual}", "size, in multiples of the usual", modes, points)


def _skews(usual: str, dtype: Any) -> Section:
    points = [
        (
            100 * NODES ** (-1 / skew),
            usual if skew == 3 else f"{usual}, skew {skew}",
            Row(partial(cases.graph, width=128, dtype=dtype, skew=skew), compiles_as=usual),
        )
        for skew in (1, 2, 3, 5, 10)
    ]
    return _sweep("skew", f"Skew: {usual}", "hub's share of edges, %", _WITH_CUSPARSE, points)


_SCALES = 0.01, 0.1, 1, 3, 10
_WIDTHS = [(w, f"graph, width {w}", _row(cases.graph, w)) for w in (1, 4, 16, 64, 128, 512)]
_FUSED = [_GRAPH, _HALF_GRAPH, _COLUMNS, "cumsum, time axis, bf16", "cumsum, rows"]

SECTIONS = [
    Section("operators", "Operators", _WITH_COPY, [*_PLAIN]),
    Section("operators", "The operators of inductor_addplug.ops", ["copy", "addplug"], [*_OURS]),
    Section("models", "Training step", [*_PEERS, WALL], [*_TRAINING]),
    Section("models", "Inference", [*_PEERS, WALL], [*_INFERENCE]),
    Section("libraries", "Libraries, training", _RIVALS, [*_LIBRARY_TRAINING]),
    Section("libraries", "Libraries, inference", _RIVALS, [*_LIBRARY_INFERENCE]),
    Section("fusion", "Fused against unfused", ["copy", "stock", "unfused", "addplug"], _FUSED),
    Section(
        "cusparse",
        "Graph aggregation against cuSPARSE",
        ["stock", "addplug", "cusparse", "cusparse+build"],
        ["graph, width 16", _GRAPH, _HALF_GRAPH],
    ),
    _sizes(_GRAPH, _WITH_CUSPARSE, lambda s: _row(cases.graph, 128, scale=s)),
    _sizes(_COLUMNS, _WITH_COPY, lambda s: _row(cases.running_sum, 0, round(8192 * s), 4096)),
    _sizes(
        _ROW_ADD,
        _WITH_COPY,
        lambda s: _row(cases.add, (round(2047 * s), 50_257), (round(2047 * s), 1)),
    ),
    _sweep("width", "Width: graph", "features a node", _WITH_CUSPARSE, _WIDTHS),
    _skews(_GRAPH, float32),
    _skews(_HALF_GRAPH, bfloat16),
]
PARTS = list(dict.fromkeys(section.part for section in SECTIONS))
MODES = list(dict.fromkeys(mode for section in SECTIONS for mode in section.modes))

# The panels of the headline chart. Those with nothing to gain are shown too.
HEADLINE = {
    "Library models, training": [*_LIBRARY_TRAINING],
    "Library models, inference": [*_LIBRARY_INFERENCE],
    "Plain PyTorch models, training": [*_TRAINING],
    "Operators": [_GRAPH, _HALF_GRAPH, _COLUMNS, "cumsum, flat", _ROW_ADD, "add, dense, bf16"],
}
