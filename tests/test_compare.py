"""`compare` as a user meets it. Only the tests marked `on_gpu` measure anything."""

import contextlib
import copy
import dataclasses
import math
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.harness import DEVICE, FORCE, Run, compilations, generated_code, picks, rand
from torch import nn
from torch._inductor.exc import LoweringException

from inductor_addplug import compare
from inductor_addplug.autoload import autoload
from inductor_addplug.comparison import compiling, contest, meters
from inductor_addplug.comparison.results import distance
from inductor_addplug.versions import is_before

on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")
off_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="it is about machines without a GPU")
NAN, INF = math.nan, math.inf
TOTAL = torch.zeros(3, device=DEVICE)


@pytest.fixture
def backends(monkeypatch):
    """Dynamo's graphs run as they are, which is quick. A test may swap in another backend."""
    chosen = SimpleNamespace(stock=lambda graph: graph, addplug=lambda graph: graph)
    monkeypatch.setattr(compiling, "compile_fx", lambda graph, *_, **__: chosen.stock(graph))
    monkeypatch.setattr(compiling, "addplug", lambda graph, *_, **__: chosen.addplug(graph))
    return chosen


def changing(change):
    """A faulty backend, whose graphs return `change` of each result."""
    return lambda graph: lambda *inputs: [change(result) for result in graph(*inputs)]


def templates(modules):
    return [Run([], module).templates for module in modules]


def random_states():
    cuda = torch.cuda.get_rng_state().tolist() if DEVICE == "cuda" else None
    return torch.get_rng_state().tolist(), cuda, random.getstate(), np.random.get_state()[2]


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x, *, group):
        x = nn.functional.dropout(self.norm(self.linear(x)), 0.5)
        return {"pooled": x.new_zeros(4, 8).index_add(0, group, x), "more": [group + 1, None]}


@pytest.mark.slow
def test_a_training_step_leaves_no_trace():
    model, x, group = Pooling().to(DEVICE), rand(12, 8).requires_grad_(), picks(4, 12)
    model.linear.weight.grad = grad = torch.ones_like(model.linear.weight)
    before, states = copy.deepcopy(model.state_dict()), random_states()
    with generated_code() as modules:
        report = compare(model, options=FORCE)(x, group=group)

    assert [bool(names) for names in templates(modules)][:3] == [False, False, True]
    assert report.differences.keys() == {"outputs", "updates", "gradients"}
    assert max(report.differences.values()) < 1e-5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.linear.weight.grad is grad and grad.eq(1).all()
    assert x.grad is None and model.linear.bias.grad is None and random_states() == states


def test_stock_is_stock_under_the_variable(monkeypatch):
    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", torch._TorchCompileInductorWrapper)
    monkeypatch.setenv("ADDPLUG", "1")
    monkeypatch.setenv("ADDPLUG_FORCE", "1")
    autoload()
    with generated_code() as modules:
        report = compare(torch.cumsum)(rand(5, 8), dim=0)
    assert templates(modules) == [[], ["column_walk"]]
    assert report.differences["outputs"] < 1e-6
    assert ("No GPU" in str(report)) == (report.addplug.step is None) == (DEVICE == "cpu")


@off_gpu
def test_without_the_interpreter_it_says_that_the_plugin_is_idle(backends, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert str(compare(lambda x: x + 1)(rand(3))).splitlines() == [
        "                       stock  addplug  stock / addplug",
        "Difference from stock",
        "  outputs                           0",
        "",
        "No tensor is on a GPU, so nothing was timed. "
        "On a CPU the plugin runs stock's code, unless TRITON_INTERPRET=1 is set.",
    ]


@dataclasses.dataclass(slots=True)
class Result:
    large: torch.Tensor
    small: list


def test_a_wrong_result_shows_wherever_it_lies(backends):
    def fn(x):
        return Result((1e6 * x).detach(), [{"deep": x[:2] * 2}])

    backends.addplug = changing(lambda y: y * 1.25 if len(y) == 2 else y)
    report = compare(fn)(rand(3).requires_grad_())
    assert report.differences == pytest.approx({"outputs": 0.25, "gradients": 0.25})
    assert re.search(r"gradients +2.5e-01", str(report))


def test_numbers_that_have_left_torch_are_compared(backends):
    backends.addplug = changing(lambda y: y * 2)
    for convert in torch.Tensor.tolist, torch.Tensor.numpy:
        outside = torch.compiler.disable(lambda y, convert=convert: convert(y.cpu()))
        report = compare(lambda x, outside: ("text", 2**70, outside(-x)))(rand(3), outside)
        assert report.differences == pytest.approx({"outputs": 1})
    assert "nothing was compared" in str(compare(lambda x: None)(rand(3)))


def test_an_update_that_one_backend_misses_shows(backends):
    def fn(x):
        x.mul_(2)

    backends.addplug, x = lambda graph: lambda *inputs: (), rand(3)
    assert compare(fn)(x).differences == pytest.approx({"updates": 0.5})


@pytest.mark.parametrize(
    ("want", "got", "expected"),
    [
        ([NAN, INF, 3.0, 4.0], [NAN, INF, 3.0, 5.0], 0.2),
        ([1.0, 2.0], [1.0, NAN], INF),
        ([NAN], [1.0], INF),
        ([INF], [-INF], INF),
        ([0.0], [0.0], 0),
        ([0.0], [1e-9], INF),
        ([], [], 0),
        ([3j], [3j + 3], 1),
        ([2**60, 1], [2**60 + 1, 1], 0.5),
        ([True, False], [True, True], 0.5),
        ([1.0], [1.0, 1.0], INF),
        ([1.0], [1], INF),
    ],
)
def test_distances(want, got, expected):
    assert distance([(torch.tensor(want), torch.tensor(got))]) == pytest.approx(expected)


def test_updated_inputs_are_put_back(backends):
    def fn(batch, part, out, seen, spread):
        batch.x = batch.x * weight + spread
        seen.append(part.add_(1).sum())
        TOTAL.add_(1)
        return out.add_(batch.x).exp()

    weight, x, whole, out = rand(3).requires_grad_(), rand(3), rand(6), rand(3)
    whole[0], batch, seen = NAN, SimpleNamespace(x=x), []
    before = whole.clone(), out.clone()
    report = compare(fn)(batch, whole[::2], out, seen, rand(1).expand(3))
    assert report.differences == {"outputs": 0, "updates": 0, "gradients": 0}
    torch.testing.assert_close((whole, out), before, rtol=0, atol=0, equal_nan=True)
    assert batch.x is x and not seen and not out.requires_grad and not TOTAL.any()


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_function_may_train_and_draw_by_itself(backends):
    def train(x):
        noise = torch.rand(3, generator=generator, device=DEVICE)
        loss = model(x + noise + random.random() + np.random.rand()).square().sum()
        loss.backward()
        optimiser.step()
        return loss

    model, generator, x = nn.Linear(3, 2).to(DEVICE), torch.Generator(DEVICE), rand(4, 3)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    before, states = copy.deepcopy(model.state_dict()), random_states()
    drawn = generator.get_state()
    assert compare(train)(x).differences == {"outputs": 0, "updates": 0}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.weight.grad is None and not optimiser.state
    assert random_states() == states and torch.equal(generator.get_state(), drawn)


def test_the_history_of_an_argument_survives(backends):
    leaf = rand(3).requires_grad_()
    x = leaf.exp()
    assert "gradients" in compare(lambda x: x.relu_() * leaf)(x).differences
    with pytest.raises(ValueError, match="pass it as an argument, or detach it"):
        compare(lambda: x * 2)()
    x.sum().backward()
    assert torch.equal(leaf.grad, leaf.exp())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients_there_is_no_backward(backends, context):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(DEVICE)
    with context():
        assert compare(model)(rand(4, 3)).differences == {"outputs": 0, "updates": 0}
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def failing(graph):
    raise LoweringException(TypeError("no | \x1b[31mkernel\nmore"), "scan", (), {})


@pytest.mark.parametrize(("name", "other"), [("stock", "addplug"), ("addplug", "stock")])
def test_one_backends_failure_is_reported(backends, name, other):
    setattr(backends, name, failing)
    with torch._dynamo.config.patch(suppress_errors=True):
        report = compare(lambda x: x + 1)(rand(3))
    assert "TypeError: no | " in getattr(report, name).error and not getattr(report, other).error
    assert f"Under {name} it failed" in str(report) and "\x1b" not in str(report)
    assert not report.differences


def test_the_users_own_error_is_raised_and_leaves_no_trace(backends):
    def fn(x):
        x.add_(1)
        torch._dynamo.graph_break()
        return x + torch.ones(5, device=x.device)

    x = torch.zeros(3, device=DEVICE)
    with pytest.raises(RuntimeError, match=r"broadcast|must match"):
        compare(fn)(x)
    assert not x.any()


@pytest.mark.parametrize(
    ("fn", "settings", "error", "message"),
    [
        ("model", {}, TypeError, "a function or a module, but got str"),
        (torch.neg, {"mode": "fast"}, RuntimeError, "mode=fast"),
        (torch.neg, {"options": {"no_such": 1}}, RuntimeError, "option no_such"),
        (torch.neg, {"options": {"addplug.forse": 1}}, ValueError, "unknown setting addplug.forse"),
        (nn.LazyLinear(2), {}, ValueError, "call it once before compare"),
    ],
)
def test_bad_input_is_named(fn, settings, error, message):
    with pytest.raises(error, match=message):
        compare(fn, **settings)(rand(3))


def test_the_users_compilations_are_left_alone(backends):
    def fn(x):
        return x * 2

    def theirs(graph, inputs):
        shapes.append([x.shape for x in inputs])
        return graph

    shapes, compiled = [], torch.compile(fn, backend=theirs)
    compiled(rand(3))
    compare(fn)(rand(4))
    before = compilations()
    compiled(rand(3))
    assert compilations() == before and shapes == [[(3,)]]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["plain", "wrapped", "in place"])
def test_graph_breaks_reach_both_backends_and_cost_the_user_nothing(backends, how):
    class Broken(nn.Module):
        def forward(self, x):
            x = x * 2
            torch._dynamo.graph_break()
            return x + 1

    def noting(name):
        def backend(graph, *_):
            seen.append((name, len(graph.graph.find_nodes(op="placeholder"))))
            return graph

        return backend

    seen, model = [], Broken()
    backends.stock, backends.addplug = noting("stock"), noting("addplug")
    if how == "in place":
        model.compile(backend=noting("user"))
    given = torch.compile(model, backend=noting("user")) if how == "wrapped" else model
    for size in 3, 4:
        compare(given)(rand(size))
    with torch._dynamo.config.patch(recompile_limit=1):
        torch.compile(Broken(), backend=noting("user"))(rand(5))
    # A dynamic size would be a second input.
    assert seen == [(name, 1) for name in [*["stock", "addplug"] * 2, "user"] for _ in range(2)]


def test_it_says_when_nothing_was_compiled(backends):
    hidden = torch.compiler.disable(lambda x: -x)
    assert "both backends ran eager" in str(compare(lambda x: hidden(x))(rand(3)))


def test_the_backends_take_turns_of_equal_length():
    def block(name, *costs):
        def run(count):
            calls.append((name, count))
            return count * costs[len(calls) == 5]  # One turn is disturbed.

        return run

    calls = []
    times = meters.wall_microseconds({"a": block("a", 1e-3, 1), "b": block("b", 0.5, 0.5)})
    assert times == pytest.approx({"a": 1e3, "b": 5e5})
    assert calls[2:] == [("a", 20), ("b", 1)] * 9


@pytest.fixture
def pretended_gpu(backends, monkeypatch):
    """A forward takes 400 µs and a backward 600. Each is a launch, which is slow under stock."""
    launches, ticks = [], []

    def backend(device_us):
        def launch(wall_us):
            ticks.append(wall_us)
            launches.append(SimpleNamespace(device_time=device_us))

        def noted(result):
            launch(400)
            if result.requires_grad:
                result.register_hook(lambda _: launch(600))
            return result

        return changing(noted)

    def device_events(call):
        launches.clear()
        call()
        return list(launches)

    backends.stock, backends.addplug = backend(450), backend(150)
    monkeypatch.setattr(contest, "_why_not_timed", lambda devices: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(meters, "time", SimpleNamespace(perf_counter=lambda: sum(ticks) / 1e6))
    monkeypatch.setattr(meters, "_SECONDS_A_TURN", 0.002)
    monkeypatch.setattr(meters, "start_profiler", launches.clear)
    monkeypatch.setattr(meters, "device_events", device_events)
    monkeypatch.setattr(meters, "peak_mib", lambda call: 8.0 * len(device_events(call)))


def test_the_table_of_a_step_that_waits_on_the_host(pretended_gpu):
    model = nn.BatchNorm1d(3).to(DEVICE)
    report = compare(model)(rand(4, 3))
    assert str(report).splitlines() == [
        "                       stock  addplug  stock / addplug",
        "Forward",
        "  wall clock, µs         400      400             1.00",
        "  device time, µs        450      150             3.00",
        "  launches                 1        1             1.00",
        "  peak memory, MiB       8.0      8.0             1.00",
        "Forward and backward",
        "  wall clock, µs       1,000    1,000             1.00",
        "  device time, µs        900      300             3.00",
        "  launches                 2        2             1.00",
        "  peak memory, MiB      16.0     16.0             1.00",
        "Difference from stock",
        "  outputs                           0",
        "  updates                           0",
        "  gradients                         0",
        "",
        "Under stock the step does not wait on the host: the device is busy for 90% of it.",
        "Under addplug the step waits on the host: the device is busy for 30% of it.",
        'Try mode="reduce-overhead" if the sizes repeat, '
        'or options={"cpp_wrapper": True} if they do not.',
    ]
    assert report.addplug.step.waits_on_host and model.num_batches_tracked == 0


def test_the_plugin_is_timed_where_stock_fails(pretended_gpu, backends):
    backends.stock = failing
    report = compare(torch.neg, mode="reduce-overhead")(rand(3))
    assert report.stock.step is None and report.addplug.step == report.addplug.forward
    assert re.search(r"wall clock, µs +- +400 +-\n.*\n.*\n  peak memory, MiB +- +- +-", str(report))
    assert "whether CUDA graphs were skipped" in str(report) and "backward" not in str(report)


class Batch(SimpleNamespace):
    def __call__(self):
        """PyTorch Geometric's batches can be called too."""


def test_each_timed_step_gets_the_arguments_as_they_were(pretended_gpu):
    def fn(batch, out):
        batch.x = torch.cat([batch.x, batch.x * weight])
        return out.add_(batch.x).exp()

    weight, batch = rand(3).requires_grad_(), Batch(x=rand(3))
    assert compare(fn)(batch, rand(6)).addplug.step.launches > 1 and len(batch.x) == 3


def test_a_function_that_keeps_recompiling_is_not_timed(pretended_gpu):
    def fn(x):
        seen.append(1)
        return x * len(seen)

    seen = []
    report = compare(fn)(rand(3))
    assert report.addplug.step is None and "compiles again at nearly every call" in str(report)


def aggregate(x, source, destination):
    return torch.zeros_like(x).index_add(0, destination, x[source]).relu()


@on_gpu
@pytest.mark.parametrize(
    "settings", [{}, {"mode": "reduce-overhead"}, {"options": {"cpp_wrapper": True}}], ids=str
)
def test_on_a_gpu_every_figure_is_measured(settings):
    x, edges = rand(2**15, 128).requires_grad_(), picks(2**15, 2, 2**19)
    report = compare(aggregate, **settings)(x, *edges)
    assert max(report.differences.values()) < 1e-2  # A sum near zero may pass the relu or not.
    for side in report.stock, report.addplug:
        assert 0 < side.forward.launches < side.step.launches
        assert min(side.forward.device_us, side.forward.wall_us, side.step.wall_us) > 0
        if "mode" in settings:
            assert side.step.peak_mib is None
        else:
            assert side.step.peak_mib >= 2 * x.nbytes / 2**20
    assert "the device is busy for" in str(report)


@on_gpu
@pytest.mark.skipif(not is_before("torch", "2.12"), reason="stock is known to fail only there")
def test_on_a_gpu_a_scan_that_stock_cannot_compile_is_timed():
    report = compare(lambda x, bias: (x + bias).cumsum(1))(rand(4, 2**16), rand(4, 1))
    assert "list indices" in report.stock.error and report.addplug.step.launches > 0
