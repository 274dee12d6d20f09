"""The ways in, the settings, the report, and living beside stock Inductor."""

import warnings

import pytest
import torch
from support.harness import (
    DEVICE,
    FORCE,
    check,
    generated_code,
    picks,
    plugged,
    python,
    rand,
)
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

import inductor_addplug
from inductor_addplug import backend
from inductor_addplug.autoload import autoload


def model(x, index, bias):
    summed = torch.zeros_like(x).index_add(0, index, x * 2).relu()
    return summed.cumsum(0).sin(), x[:, :7] + bias


def inputs():
    return rand(20, 128), picks(20, 20), rand(20, 1)


def code_of(compiled, *args):
    torch.compiler.reset()
    with generated_code() as modules:
        compiled(*args)
    return "".join(modules)


def ours(code):
    return "def triton_addplug" in code


def test_disable_leaves_a_family_to_stock(monkeypatch):
    monkeypatch.setenv("ADDPLUG_DISABLE", "scan, add")
    run = check(model, *inputs(), runs="sorted_segments")
    assert not {"column_walk", "flat_tiles"} & set(run.templates)


def test_an_option_beats_its_variable(monkeypatch):
    monkeypatch.setenv("ADDPLUG_DISABLE", "scan")
    monkeypatch.setenv("ADDPLUG_FORCE", "1")
    run = check(model, *inputs(), runs="column_walk", options={"addplug.disable": ["scatter"]})
    assert "sorted_segments" not in run.templates


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"addplug.forse": True}, {}, "addplug.disable, addplug.force"),
        ({"addplug.force": "maybe"}, {}, "valid values are 1, true, on, yes and 0"),
        ({"addplug.disable": "sort"}, {}, "add, scatter, scan"),
        ({}, {"ADDPLUG_DISABLE": "scans"}, "ADDPLUG_DISABLE.*add, scatter, scan"),
        ({}, {"ADDPLUG_FORSE": "1"}, "ADDPLUG_DISABLE, ADDPLUG_FORCE"),
        ({"no_such_inductor_option": 1}, {}, "no_such_inductor_option"),
    ],
)
def test_a_bad_setting_lists_the_valid_ones(monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=message):
        plugged(model, options=options)(*inputs())


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.17.0a0+git1234", "3.0.0"])
def test_an_unsupported_torch_is_named(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(RuntimeError, match=r"supports torch 2\.11 to 2\.16"):
        inductor_addplug.inductor_configs()
    with pytest.raises(RuntimeError, match=r"supports torch 2\.11 to 2\.16"):
        plugged(model)(*inputs())


class Counting(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return "counting"


def test_a_users_passes_still_run():
    before, seen, schedules = Counting(), [], []

    def after(graph):  # a plain function, which no cache can key
        seen.extend(str(node.target) for node in graph.nodes)

    def schedule(nodes):
        schedules.append(nodes)
        return nodes

    options = {**FORCE, "post_grad_custom_post_pass": after, "_pre_fusion_custom_pass": schedule}
    with torch._inductor.config.patch(post_grad_custom_pre_pass=before):
        for _ in range(2):
            assert ours(code_of(plugged(model, options=options), *inputs()))
    assert (before.calls, len(schedules), seen.count("aten.cumsum.default")) == (2, 2, 2)


def test_stock_and_plugin_never_share_a_cached_graph(monkeypatch):
    def fn(x):
        return (x * 1.25).cumsum(0)

    def hits():
        return counters["inductor"]["fxgraph_cache_hit"]

    # With the scan left to stock, only the cache key tells these compilations apart.
    same_backend = {"cpu_backend": "triton"} if DEVICE == "cpu" else None
    x, start = rand(30, 8), hits()
    assert ours(code_of(plugged(fn), x))
    assert not ours(code_of(torch.compile(fn, options=same_backend), x))
    assert not ours(code_of(plugged(fn, options={"addplug.disable": "scan"}), x))
    assert hits() == start
    assert ours(code_of(plugged(fn), x))
    assert hits() == start + 1
    monkeypatch.setattr(backend, "_source_hash", lambda: "another release")
    assert ours(code_of(plugged(fn), x))
    assert hits() == start + 1


def test_a_late_backward_belongs_to_its_own_compilation():
    def fn(x):
        return x.cumsum(0) * 3

    x = rand(31, 8).requires_grad_()
    with_plugin = plugged(fn)(x)
    stock = torch.compile(fn, options={"cpu_backend": "triton"})(x)
    for result, expected in ((stock, False), (with_plugin, True)):
        with generated_code() as modules:
            result.sum().backward()
        assert modules and ours("".join(modules)) == expected


def test_explain_reports_forward_and_backward_with_warm_caches():
    x, index, bias = inputs()
    plugged(model)(x.requires_grad_(), index, bias)[0].sum().backward()
    x.grad = None
    for _ in range(2):
        report = inductor_addplug.explain(model, options=FORCE)(x, index, bias=bias)
        (scatter,) = [site for site in report.sites if site.op == "index_add"]
        assert scatter.template == "sorted_segments"
        assert scatter.source == f"{__file__}:{model.__code__.co_firstlineno + 1}"
        assert "mul" in scatter.fused
        assert any("sin" in site.fused for site in report.sites)
        assert [site.template for site in report.sites if site.op == "cumsum"] == [
            "column_walk"
        ] * 2
    assert x.grad is None
    assert all(word in str(report) for word in ("template", "sorted_segments", "flat_tiles"))


def test_explain_gives_reasons_and_uses_up_no_recompilations():
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            sites = inductor_addplug.explain(model, options={"addplug.disable": "scan"})(
                *inputs()
            ).sites
            reasons = {site.op: site.reason for site in sites if site.template is None}
            assert "disabled" in reasons["cumsum"] and "small" in reasons["add"]
        check(model, *inputs(), runs="column_walk", slack=10)


SCRIPT = """
import sys, torch
print("heavy", [m for m in ("triton", "torch._dynamo", "torch._inductor") if m in sys.modules])
from torch._inductor.utils import run_and_get_code
x = torch.ones(30, 4, device="{device}")
for _ in range(2):
    torch.compiler.reset()
    result, (code,) = run_and_get_code(torch.compile(lambda x: x.cumsum(0), {arguments}), x)
    print("ours", "def triton_addplug" in code, result[-1].tolist())
"""


def run_script(arguments="", device=DEVICE, **env):
    done = python("-c", SCRIPT.format(device=device, arguments=arguments), **env)
    assert done.returncode == 0, done.stderr
    assert "heavy []" in done.stdout or "TORCH_LOGS" in env  # with it, torch imports them itself
    assert "[30.0, 30.0, 30.0, 30.0]" in done.stdout
    return done


def test_the_variable_plugs_into_an_unchanged_script_and_logs_every_time():
    done = run_script(
        "options={'addplug.force': True}", ADDPLUG="1", TORCH_LOGS="+inductor_addplug"
    )
    assert done.stdout.count("ours True") == 2
    assert done.stderr.count("column_walk") == 2


WORKERS = """
import sys, torch
from unittest.mock import patch
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
with (
    patch("torch.cuda.is_initialized", return_value={uses_gpu}),
    patch.object(AsyncCompile, "warm_pool", lambda: print("started", config.compile_threads)),
):
    torch.compile(torch.cumsum, {arguments})
assert "torch._inductor.compile_fx" in sys.modules
"""


@pytest.mark.parametrize(
    ("uses_gpu", "arguments", "switch", "printed"),
    [
        (True, "backend='addplug'", "0", "started 5"),
        (False, "backend='addplug'", "0", ""),
        (True, "options={'compile_threads': 3}", "1", "started 3"),
    ],
)
@pytest.mark.slow
def test_the_compiler_loads_before_the_first_call(uses_gpu, arguments, switch, printed):
    script = WORKERS.format(uses_gpu=uses_gpu, arguments=arguments)
    done = python("-c", script, ADDPLUG=switch, TORCHINDUCTOR_COMPILE_THREADS="5")
    assert (done.returncode, done.stdout.strip()) == (0, printed), done.stderr


def test_without_the_variable_nothing_changes():
    assert "ours True" not in run_script(ADDPLUG_FORCE="1").stdout


def test_without_the_interpreter_cpu_tensors_go_to_stock():
    done = run_script(
        "backend='addplug'",
        "cpu",
        TRITON_INTERPRET=None,
        ADDPLUG_FORCE="1",
        TORCH_LOGS="inductor_addplug",
    )
    assert "ours True" not in done.stdout
    assert "not on an NVIDIA GPU" in done.stderr


def test_a_bad_variable_never_breaks_import_torch():
    done = python("-W", "error::UserWarning", "-c", "import torch", ADDPLUG="maybe")
    assert done.returncode == 0 and done.stderr.count("valid values are 1, true") == 1


@pytest.mark.parametrize("version", ["2.10.0", "2.17a0", "unknown"])
def test_on_an_unsupported_torch_the_variable_warns_and_changes_nothing(monkeypatch, version):
    stock = torch._TorchCompileInductorWrapper
    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", stock)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv("ADDPLUG", "1")
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        autoload()
    (warning,) = shown
    assert f"torch {version} is installed" in str(warning.message)
    assert torch._TorchCompileInductorWrapper is stock


def test_the_demo():
    done = python("-m", "inductor_addplug", TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    # On a GPU its columns are long enough to be cut up.
    own = ("lookback", "stock Inductor") if DEVICE == "cuda" else ("column_walk", "interpreter")
    for word in ("sorted_segments", "flat_tiles", "(ok)", *own):
        assert word in done.stdout
