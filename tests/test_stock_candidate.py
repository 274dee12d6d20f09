"""Stock's own kernel stands in for an add of ours wherever tuning prefers it."""

from unittest.mock import patch

import pytest
import torch
from support.harness import FORCE, check, compare, decisions, picks, plugged, rand, with_card

from inductor_addplug.inductor.tuning import StockCandidate, Tuner


@pytest.fixture
def stock_calls():
    """Small adds count as large, and stock's kernel always wins."""
    with (
        with_card(small_add_elements=1),
        patch.object(Tuner, "is_slower_than_stock", return_value=True),
        patch.object(StockCandidate, "run", autospec=True, side_effect=StockCandidate.run) as run,
    ):
        yield run


CASES = {
    "broadcast": lambda a, b: (a + b[:, :1]).relu(),
    "transposed": lambda a, b: a[:36, :36] + b[:36, :36].t(),
    "input_updated": lambda a, b: a.add_(b),
    "buffer_reused": lambda a, b: (a @ b.t() + 1).sin(),
    "two_results": lambda a, b: (a + b, (a + b) * a),
    "gathered": lambda a, b: a[(b[:, 0] > 0).long()] + b,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_same_results(stock_calls, case, dynamic):
    compiled = plugged(CASES[case], options={}, dynamic=dynamic)
    shapes = [(40, 48), (37, 45)] if dynamic else [(40, 48)]
    for calls, shape in enumerate(shapes, 1):
        compare(compiled, CASES[case], (rand(*shape), rand(*shape)), slack=4)
        assert stock_calls.call_count == calls


def test_it_draws_the_same_random_numbers(stock_calls):
    x, results = rand(40, 48), []
    for options in ({}, FORCE):
        torch.manual_seed(0)
        results.append(plugged(lambda x: x + torch.rand_like(x), options=options)(x))
    assert torch.equal(*results) and stock_calls.call_count == 1


def test_the_report_names_our_template_and_says_so(stock_calls):
    with decisions() as found:
        plugged(torch.add, options={})(picks(9, 100), picks(9, 100))
    (site,) = found.sites
    assert site.template == "flat_tiles" and "tuning may prefer stock's" in site.reason


@pytest.mark.parametrize("options", [FORCE, {"deterministic": True}], ids=["force", "repeatable"])
def test_it_is_no_candidate_if_ours_is_forced_or_the_bits_must_repeat(stock_calls, options):
    check(torch.add, rand(100), rand(100), runs="flat_tiles", options=options)
    assert not stock_calls.called
