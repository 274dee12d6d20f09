"""The monoids that all back ends share, and a scatter by one that has several values."""

import math
from dataclasses import replace

import pytest
import torch
from support.harness import check, picks, rand, skewed
from torch._inductor import virtualized

from inductor_addplug import lowerings, monoids, scatter
from inductor_addplug.scatter.reduction import REDUCERS, Reducer
from inductor_addplug.sites.scatter_forms import indexed_site

F64 = torch.float64
MONOIDS = {
    **{name: monoids.named(name, F64) for name in monoids.OPERATORS},
    "recurrence": monoids.linear_recurrence(F64),
    "argmax": monoids.arg_extreme("max", F64, torch.int64),
    "argmin": monoids.arg_extreme("min", F64, torch.int64),
    "segmented": monoids.segmented(monoids.linear_recurrence(F64)),
    "side_by_side": monoids.side_by_side([monoids.named("max", F64), monoids.named("sum", F64)]),
}


@pytest.mark.parametrize("name", MONOIDS)
def test_the_laws_hold(name):
    monoid = MONOIDS[name]

    def combine(earlier, later):
        return monoid.combine(monoids.EagerArithmetic(), earlier, later)

    # Few distinct values make ties.
    a, b, c = ([torch.randint(3, (200,)).to(dtype) for dtype in monoid.dtypes] for _ in range(3))
    nothing = list(map(torch.full_like, a, monoid.identity))
    torch.testing.assert_close(combine(combine(a, b), c), combine(a, combine(b, c)))
    torch.testing.assert_close([combine(nothing, a), combine(a, nothing)], [a, a])
    assert all(map(torch.equal, combine(a, b), combine(b, a))) == monoid.commutes


@torch.library.custom_op("test_monoids::index_logsumexp", mutates_args=())
def index_logsumexp(base: torch.Tensor, index: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return base.double().exp().index_add(0, index, rows.double().exp()).log().to(base.dtype)


index_logsumexp.register_fake(lambda base, *_: torch.empty_like(base))


def online_logsumexp(dtype):
    """The state is a maximum, and the sum of exponentials relative to it."""

    def combine(do, earlier, later):
        high = do.apply("maximum", dtype, earlier[0], later[0])
        level = do.where(do.apply("eq", dtype, high, -math.inf), dtype, 0, high)
        shares = [total * do.apply("exp", dtype, own - level) for own, total in (earlier, later)]
        return [high, shares[0] + shares[1]]

    return Reducer(
        monoids.Monoid((dtype, dtype), (-math.inf, 0), combine, commutes=True),
        to_state=lambda value: [value, virtualized.ops.constant(1, dtype)],
        to_value=lambda state: state[0] + virtualized.ops.log(state[1]),
    )


@pytest.fixture
def registered(monkeypatch):
    def read(node):
        return replace(indexed_site(node, [node.args[1]], node.args[2]), combiner="logsumexp")

    op = torch.ops.test_monoids.index_logsumexp.default
    monkeypatch.setitem(lowerings.FORMS, op, lowerings.Form("scatter", read, scatter.claim))
    monkeypatch.setitem(REDUCERS, "logsumexp", online_logsumexp)


@pytest.mark.parametrize("width", [1, 24])
def test_a_scatter_reduces_by_several_values(registered, width):
    def fn(base, x, source, destination):
        return index_logsumexp(base, destination, 3 * x[source]).relu()

    args = rand(7, width), rand(30, width), picks(30, 5000), skewed(6, 5000)
    check(fn, *args, runs="sorted_segments")


def test_a_small_scatter_reduces_by_several_values_in_one_launch(registered):
    args = rand(9, 5), picks(7, 100), rand(100, 5)
    run = check(lambda *args: index_logsumexp(*args), *args, runs="single_launch", options={})
    assert len(run.kernels) == 1
