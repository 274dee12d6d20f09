"""Edge softmax and its weighted sums in one pass."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, FORCE, check, compare, picks, pinned, plugged, rand, skewed

from inductor_addplug import report
from inductor_addplug.hardware.targets import H100
from inductor_addplug.scatter.plan import repays_one_pass
from inductor_addplug.scatter.problem import ScatterProblem
from inductor_addplug.settings import Settings

NODES, EDGES = 9, 150  # One row is a hub.


def spread(index, like):
    return index.view(-1, *[1] * (like.ndim - 1)).expand_as(like)


def zeros(rows, like):
    return like.new_zeros(rows, *like.shape[1:])


def maximum(score, dst, rows):
    return zeros(rows, score).scatter_reduce(
        0, spread(dst, score), score, "amax", include_self=False
    )


def total(messages, dst, rows):
    return zeros(rows, messages).index_add(0, dst, messages)


def softmax(score, dst, rows):
    weight = (score - maximum(score.detach(), dst, rows)[dst]).exp()
    return weight / (total(weight, dst, rows) + 1e-16)[dst]


def attend(score, values, src, dst):
    return total(values[src] * softmax(score, dst, len(values))[..., None], dst, len(values))


def additive(x, y, src, dst):
    return attend(F.leaky_relu(x[..., 0][src] + y[..., 1][dst], 0.2), x, src, dst)


def dot(x, y, src, dst):
    return attend((y[dst] * x[src]).sum(-1) / 3, x, src, dst)


def gatv2(x, y, src, dst):
    return attend((F.leaky_relu(x[src] + y[dst], 0.2) * y[0]).sum(-1), x, src, dst)


def channels(x, y, src, dst):
    message = x[src].relu() + 1e-7
    return total(message * softmax(message * y[0, 0, 0], dst, len(x)), dst, len(x))


def pooling(x, y, src, dst):
    items = x.flatten(1)[src]
    score = (items * y.flatten(1)[dst]).sum(-1) / 4
    weight = (score - maximum(score.detach(), dst, len(x))[dst]).exp()
    mass = total(weight, dst, len(x)).clamp(min=1e-9)
    return total(items * weight[:, None], dst, len(x)) / mass[:, None]


FORMS = [additive, dot, gatv2, channels, pooling]


def slow(fn):
    return pytest.param(fn, marks=pytest.mark.slow)


def graph(nodes=NODES, edges=EDGES, heads=2, width=8, dtype=torch.float32):
    """The last row has no edges."""
    tables = [rand(nodes, heads, width, dtype=dtype) for _ in range(2)]
    return *tables, picks(nodes, edges), skewed(nodes - 1, edges)


def fused(fn, *args, **kwargs):
    """Checks the results. Returns the run, and the number of scatters that a softmax took."""
    with report.collecting() as found:
        run = check(fn, *args, runs="sorted_segments", **{"slack": 4, **kwargs})
    return run, sum("edge softmax" in site.reason for site in found.sites)


@pytest.mark.parametrize("fn", FORMS)
def test_each_form_takes_one_pass(fn):
    run, scatters = fused(fn, *graph(width=12))
    assert scatters == 3 and run.templates.count("sorted_segments") == 1
    assert "sddmm" not in run.templates and f"({EDGES}, 2" not in run.code


@pytest.mark.parametrize("fn", [*map(slow, [additive, dot, gatv2, pooling]), channels])
def test_gradients_need_nothing_of_the_size_of_the_messages(fn):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        plugged(fn)(*(t.requires_grad_(t.is_floating_point()) for t in graph(width=16)))
    assert 0 < max(sizes) < EDGES * 16
    assert fused(fn, *graph(), grad=True, slack=16)[1] == 3


@pytest.mark.parametrize(
    "fn, dtype", [(additive, torch.bfloat16), (dot, torch.float16), (channels, torch.float64)]
)
def test_other_types(fn, dtype):
    assert fused(fn, *graph(width=16, dtype=dtype))[1] == 3


@pytest.mark.parametrize("fn", [slow(gatv2), channels])
def test_one_graph_serves_all_sizes(fn):
    compiled = plugged(fn, dynamic=True)
    run = compare(compiled, fn, graph(heads=3), slack=4)
    assert run.templates.count("sorted_segments") == 1
    for sizes in ((17, 300, 5, 16), (2, 2, 2, 8)):
        assert not compare(compiled, fn, graph(*sizes), slack=4).code


@pytest.mark.parametrize("returns_maximum", [False, True])
def test_the_highest_score_has_a_weight_of_one_in_half_precision(returns_maximum):
    def fn(x, dst):
        score = (x * x).sum(-1, keepdim=True)
        top = maximum(score, dst, NODES)
        return total(x * (score - top[dst]).exp(), dst, NODES), top if returns_maximum else dst

    x, dst = 3 * rand(NODES, 2, 16, dtype=torch.bfloat16), torch.arange(NODES, device=DEVICE)
    assert fused(fn, x, dst, slack=1)[1] == 2


def test_a_deterministic_softmax_takes_a_stable_ordering(deterministic):
    run, scatters = fused(dot, *graph(edges=1200))
    assert scatters == 3 and "counting_sort" not in run.templates


def by_zeros(score, dst):
    return zeros(NODES, score).index_reduce(0, dst, score, "amax")


def by_infinity(score, dst):
    lowest = score.new_full((NODES, 2), -math.inf)
    return lowest.scatter_reduce(0, spread(dst, score), score, "amax")


EXPONENTS = {
    "plain": lambda s, dst: s - maximum(s, dst, NODES).index_select(0, dst),
    "from zero": lambda s, dst: s - by_zeros(s, dst).gather(0, spread(dst, s)),
    "from infinity": lambda s, dst: -F.embedding(dst, by_infinity(s, dst)) + s,
    "guarded": lambda s, dst: (s - by_infinity(s, dst).clamp(min=-1e30)[dst]) / 2,
}


@pytest.mark.parametrize("spelling", EXPONENTS)
def test_spellings_with_empty_rows_and_scores_that_are_not_finite(spelling):
    def fn(score, values, dst):
        weight = EXPONENTS[spelling](score, dst).exp()
        mass = zeros(NODES, score).scatter_add(0, spread(dst, score), weight)
        weight = weight * mass[dst].reciprocal()
        return mass, weight, total(weight.unsqueeze(2) * values, dst, NODES)

    score, dst = 20 * rand(EDGES, 2), torch.arange(EDGES, device=DEVICE).clamp(max=28) // 4
    score[:4], score[4], score[10, 0], score[13, 1] = -math.inf, -math.inf, math.inf, math.nan
    score[28:99] = -math.inf  # Whole pieces of the hub have no weight.
    assert fused(fn, score, rand(EDGES, 2, 8), dst)[1] == 3


@pytest.mark.slow
def test_dropout_edge_features_and_a_sink():
    def fn(x, y, src, dst, features, keep):
        score = (y[dst] * (x[src] + features)).sum(-1)
        top = maximum(score, dst, NODES)
        weight = (score - top[dst]).exp()
        mass = total(weight, dst, NODES) + (y[0, :, 0] - top).exp()
        weight = keep * (weight / mass[dst]) * 2
        return y.index_add(0, dst, (x[src] + features) * weight[..., None]).relu()

    assert fused(fn, *graph(), rand(EDGES, 2, 8), rand(EDGES, 2) > 0, grad=True, slack=16)[1] == 3


def test_random_dropout_stays_in_the_pass():
    def fn(score, dst):
        weight = F.dropout(softmax(score, dst, NODES), 0.5)
        return weight, total(weight[..., None] * torch.ones(8, device=DEVICE), dst, NODES)

    dst = skewed(NODES, EDGES)
    with report.collecting() as found:
        weight, result = plugged(fn)(rand(EDGES, 2).requires_grad_(), dst)
    assert sum("edge softmax" in site.reason for site in found.sites) == 3
    assert 0.3 < (weight == 0).float().mean() < 0.7
    torch.testing.assert_close(result[..., 0], total(weight, dst, NODES))


def test_heads_may_come_first():
    def fn(score, values, dst):
        index, start = dst.expand_as(score), score.new_zeros(2, NODES)
        top = start.scatter_reduce(1, index, score, "amax", include_self=False)
        weight = (score - top[:, dst]).exp()
        mass = start.index_add(1, dst, weight)
        messages = values * (weight / mass[:, dst])[..., None]
        return top, mass, values.new_zeros(2, NODES, 8).index_add(1, dst, messages)

    assert fused(fn, rand(2, EDGES), rand(2, EDGES, 8), picks(NODES - 1, EDGES))[1] == 3


NEAR_MISSES = {
    "another score": (lambda s, m, v, src, dst: v * (2 * s - m[dst]).exp(), 0),
    "another index": (lambda s, m, v, src, dst: v * (s - m[src]).exp(), 0),
    "another head": (lambda s, m, v, src, dst: v * (s - m.flip(-1)[dst]).exp(), 0),
    "crossed axes": (lambda s, m, v, src, dst: v * (s.mT - m[dst]).exp(), 0),
    "a negative sharpness": (lambda s, m, v, src, dst: v * (m[dst] - s).exp(), 0),
    "a divisor": (lambda s, m, v, src, dst: v / (s - m[dst]).exp(), 0),
    "a term": (lambda s, m, v, src, dst: v + (s - m[dst]).exp(), 0),
    "a hit": (lambda s, m, v, src, dst: v * (s - m[dst]).exp() * m[dst], 2),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    message, wanted = NEAR_MISSES[name]

    def fn(score, values, src, dst):
        return total(message(score, maximum(score, dst, 7), values, src, dst), dst, 7)

    args = rand(40, 4, 4), rand(40, 4, 4), picks(7, 40), picks(7, 40)
    assert fused(fn, *args, options=pinned("Segments"))[1] == wanted


def test_softmaxes_that_need_each_other_stay_apart():
    def fn(s, t, dst):
        first, second = maximum(s, dst, NODES), maximum(t, dst, NODES)
        crossed = (s - first[dst]).exp() * second[dst], (t - second[dst]).exp() * first[dst]
        return [total(message, dst, NODES) for message in crossed]

    assert fused(fn, rand(EDGES, 8), rand(EDGES, 8), picks(NODES, EDGES))[1] == 2


def test_a_sum_into_an_earlier_sum_stays_apart():
    def fn(score, values, dst):
        weight = (score - maximum(score, dst, NODES)[dst]).exp()
        return total(weight, dst, NODES).index_add(0, dst, weight * values)

    assert fused(fn, rand(EDGES, 8), rand(EDGES, 8), picks(NODES, EDGES))[1] == 2


def test_a_bad_index_is_an_error():
    if DEVICE != "cpu":
        pytest.skip("a failed check ends the process's use of the GPU")
    x, y, src, dst = graph()
    dst[5] = -1
    with pytest.raises(Exception, match="out of bounds"):
        plugged(dot)(x, y, src, dst)


def test_the_npu_runs_the_same_program():
    options = FORCE | {"addplug.target": "ascend-a2"}
    with report.collecting() as found:
        compare(plugged(gatv2, options=options), gatv2, graph(), slack=4)
    assert any(site.template for site in found.sites)
    assert not any("edge softmax" in site.reason for site in found.sites)


@pytest.mark.parametrize(
    "edges, width, wanted", [(5000, 1, True), (4e6, 1, False), (4e6, 32, True)]
)
def test_one_pass_is_chosen_where_it_saves_launches_or_rows_are_wide(edges, width, wanted):
    divisor = ScatterProblem(
        rows=int(edges) // 10, entries=int(edges), width=4, dtype=torch.float32
    )
    members = [replace(divisor, combiner="amax", include_self=False), divisor]
    members += [replace(divisor, width=4 * width)] * (width > 1)
    assert repays_one_pass(members, members, H100, Settings()) == wanted
