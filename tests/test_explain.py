"""What `explain` says of a model: places, sizes, launches, graph breaks and work left in ATen."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, FORCE, Run, generated_code, picks, rand
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_addplug import explain
from inductor_addplug.npu import runtime
from inductor_addplug.report import Finding, Report, Site

ASCEND = {**FORCE, "addplug.target": "ascend-a2"}


def line(fn, offset):
    return f"tests/test_explain.py:{fn.__code__.co_firstlineno + offset}"


def without_adds(report):
    return [site for site in report.sites if site.family != "add"]


class Pool(nn.Module):
    def forward(self, x, index):
        return torch.zeros_like(x).index_add(0, index, x + 1)


class Net(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, index):
        for layer in self.layers:
            x = layer(x, index)
        return x


def test_scatters_lead_with_their_modules_and_adds_take_a_line():
    report = explain(Net([Pool(), Pool()]), options=FORCE)(rand(20, 4), picks(20, 20))
    here = line(Pool.forward, 1)
    assert [site.place for site in without_adds(report)] == [f"layers.{n} ({here})" for n in (0, 1)]
    title, _, row, _, _, adds = str(report).splitlines()
    assert title.startswith("Scatters and scans: 2, of which 2 ours")
    assert f"layers.{{0,1}} ({here})" in row and "20 entries, 20 rows, 4 columns" in row
    count = [site.op for site in report.sites].count("add")
    assert count >= 2 and adds.startswith(f"Adds: {count}, of which {count} in our kernels")
    assert "stock" not in str(report)


def test_a_model_that_is_already_compiled_keeps_its_paths():
    model = torch.compile(Net([Pool()]), backend="addplug")
    (site,) = without_adds(explain(model)(rand(20, 4), picks(20, 20)))
    assert site.place == f"layers.0 ({line(Pool.forward, 1)})"


def test_torchs_own_function_is_placed_where_explain_is_called():
    def run():
        return explain(torch.cumsum)(rand(5, 4), 0)

    assert [site.place for site in run().sites] == [line(run, 1)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_and_launches_are_those_of_the_generated_code(dynamic):
    def fn(x, index, y):
        return x.new_zeros(9, 128).index_add(0, index, x), y.cumsum(1)

    with generated_code() as modules:
        report = explain(fn, options=FORCE, dynamic=dynamic)(
            rand(20, 128), picks(9, 20), rand(3, 7, 5)
        )
    sites = {site.family: site for site in report.sites}
    assert sites["scatter"].sizes == {"entries": 20, "rows": 9, "columns": 128}
    assert sites["scan"].sizes == {"steps": 7, "lanes": 15}
    assert sites["scan"].launches == 1
    assert sites["scatter"].launches == len(Run([], "".join(modules)).kernels) - 1 > 1


def test_a_scatter_of_backward_has_the_line_of_its_forward():
    def fn(table, index):
        return F.embedding(index, table)

    report = explain(fn)(rand(9, 4).requires_grad_(), picks(9, 20))
    (site,) = without_adds(report)
    assert site.backward and site.ours and site.launches and site.place == line(fn, 1)
    assert site.sizes == {"entries": 20, "rows": 9, "columns": 4}
    assert f"{site.op}, backward" in str(report)


@pytest.mark.parametrize(
    ("options", "reason"), [({"addplug.disable": "scan"}, "disabled"), ({}, "too small")]
)
def test_stocks_kernel_is_not_called_ours(options, reason):
    report = explain(lambda x: x.cumsum(0) * 2, options=options)(rand(9, 8))
    (site,) = report.sites
    assert reason in site.reason and not site.ours and site.launches == 1
    assert "1, of which 0 ours" in str(report) and " stock " in str(report)


def test_a_size_that_depends_on_data_is_unknown():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = explain(lambda x: x[x[:, 0] > 0].cumsum(0))(rand(9, 4))
    assert [site.sizes for site in without_adds(report)] == [{"steps": None, "lanes": 4}]
    assert "? steps, 4 lanes" in str(report)


def test_a_flattened_graph_is_placed_where_it_is_called():
    args = rand(20, 4), picks(20, 20)
    graph = make_fx(Pool())(*args)

    def fn(x, index):
        return graph(x, index)

    (site,) = without_adds(explain(fn)(*args))
    assert line(fn, 1) in site.place


def test_a_break_in_a_flattened_graph_is_listed_once():
    args = rand(9, 4), picks(9, 20)
    graph = make_fx(lambda x, index: index.nonzero())(*args)
    (found,) = explain(Net([graph]))(*args).graph_breaks
    assert found.place == f"layers.0 ({line(Net.forward, 2)})"


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyG needs torch.jit.script")
def test_a_librarys_scatter_is_placed_in_the_users_model():
    gnn = pytest.importorskip("torch_geometric.nn")
    model = Net([gnn.GATv2Conv(4, 4)]).to(DEVICE).requires_grad_(False)
    report = explain(model)(rand(9, 4), picks(9, 2, 20))
    places = [found.place for found in (*without_adds(report), *report.graph_breaks)]
    assert len(places) == 4
    assert all(p.startswith("layers.0") and line(Net.forward, 2) in p for p in places), places
    assert "remove_self_loops" in report.graph_breaks[0].what
    # PyG generates its layers' code, in temporary files that are named after them.
    assert "GATv2Conv_" not in str(report) and len(str(report).splitlines()) <= 25


def test_graph_breaks_are_listed_each_time_with_advice():
    def fn(x, index):
        counts = torch.bincount(index)
        if x.sum() > 0:
            return x.cumsum(0), counts
        return x, counts

    for _ in range(2):
        report = explain(fn)(rand(9, 4).abs(), picks(9, 20))
        counting, branching = report.graph_breaks
        assert counting.place == line(fn, 1) and "index_add" in counting.advice
        assert branching.place == line(fn, 2) and "torch.where" in branching.advice
        assert [found.what for found in report.left_in_aten] == ["bincount"]
        assert [site.place for site in without_adds(report)] == [line(fn, 3)]
    assert "Graph breaks: 2" in str(report) and branching.advice in str(report)


def test_a_break_that_leaves_a_function_to_eager_says_so():
    def fn(x):
        for _ in range(2):
            x = x[x > 0]
        return x

    for _ in range(2):
        (found,) = explain(fn)(rand(9)).graph_breaks
        assert found.place == line(fn, 2) and "fn to eager" in found.what


def test_work_left_in_aten_is_listed_with_advice():
    def fn(volume, grid, x, lengths):
        sampled = F.grid_sample(volume, grid, align_corners=False)
        return sampled, torch.segment_reduce(x, "prod", lengths=lengths, unsafe=True)

    volume, lengths = rand(1, 1, 3, 3, 3).requires_grad_(), torch.tensor([2, 3], device=DEVICE)
    report = explain(fn)(volume, rand(1, 2, 2, 2, 3), rand(5, 4), lengths)
    assert {found.what: found.place for found in report.left_in_aten} == {
        "grid_sampler_3d_backward": line(fn, 1),
        "segment_reduce": line(fn, 2),
    }
    assert all(found.advice in str(report) for found in report.left_in_aten)


def test_a_sparse_product_is_listed():
    def fn(matrix, x):
        return torch.sparse.mm(matrix, x)

    report = explain(fn)(rand(4, 4).to_sparse(), rand(4, 4))
    assert report.left_in_aten and all("index_add" in one.advice for one in report.left_in_aten)


def test_launches_on_ascend_are_the_runtimes(monkeypatch):
    def fn(x, index):
        return x.new_zeros(9, 8).index_add(0, index, x).cumsum(0)

    started = []
    monkeypatch.setattr(runtime, "start", lambda launch, tensors: started.append(launch))
    scatter, scan = explain(fn, options=ASCEND)(rand(20, 8), picks(9, 20)).sites
    assert scatter.ours and scatter.sizes == {"entries": 20, "rows": 9, "columns": 8}
    assert scan.ours and scan.launches == 1
    # The accumulator and the flag for a bad index are filled by torch.
    assert scatter.launches == len(started) - 1 + 2


def test_a_compilation_without_explain_surveys_nothing(monkeypatch):
    explain(lambda x: x.cumsum(0))(rand(5, 8))
    watching = sys.modules["inductor_addplug.survey.watching"]
    for name in ("mark", "launches", "V"):
        monkeypatch.delattr(watching, name)
    x = rand(6, 8)
    torch.testing.assert_close(torch.compile(torch.cumsum, backend="addplug")(x, 0), x.cumsum(0))


def test_a_deep_model_is_folded_and_odd_names_stay_on_one_line():
    def site(place):
        return Site("cumsum", "", "row_walk", "why", family="scan", place=place, launches=1)

    sites = [site(f"blocks.{number}.mix (model.py:7)") for number in range(48)]
    report = Report([*sites, site("a\nb (model.py:9)")], (Finding("x\ny", "c\nd", "Advice."),))
    lines = str(report).splitlines()
    assert "blocks.{0..47}.mix (model.py:7)" in lines[2] and "in 49 launches" in lines[0]
    assert len(lines) == 9
