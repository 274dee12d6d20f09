"""`histc` and `bincount`, spelt as scatters."""

import math
from unittest.mock import patch

import pytest
import torch
from support.bounds import checked_accesses
from support.harness import (
    DEVICE,
    FORCE,
    assert_matches,
    check,
    compare,
    compilations,
    generated_code,
    picks,
    plugged,
    rand,
    with_card,
)

from inductor_addplug import report

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def sizes_may_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield


def counted(fn, *args, options=FORCE):
    """The result, and the number of times that the host waited."""
    with generated_code() as modules, checked_accesses():
        result = plugged(fn, options=options)(*args)
    assert "triton_addplug_" in modules[0] and "= torch.ops.aten." not in modules[0]
    return result, modules[0].count(".item()")


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=slow)])
def test_values_on_the_edges_fall_as_in_eager(dtype):
    def fn(x):
        return torch.histc(x, 49, -0.3, 4.6)

    edges = torch.linspace(-0.3, 4.6, 50, dtype=dtype, device=DEVICE)
    near = [edges.nextafter(edges + step) for step in (-1, 0, 1)]
    x = torch.cat([*near, edges.new_tensor([math.nan, math.inf, -math.inf, 1e30])]).view(2, -1).T
    got, waits = counted(fn, x)
    assert torch.equal(got, fn(x)) and got.dtype == dtype and not waits


@slow
@pytest.mark.parametrize(("low", "high", "spread"), [(2, 9, 12), (0, 0, 12), (0, 0, 1)])
def test_integers_are_counted_with_no_wait(low, high, spread):
    x = picks(spread, 200, dtype=torch.int32)
    # Only a GPU's eager takes integers, and tracing knows that.
    with patch("torch._meta_registrations.device_hint", lambda _: "cuda"):
        options = {} if low == high else FORCE
        got, waits = counted(lambda x: x.histc(8, low, high), x, options=options)
    assert torch.equal(got, x.double().histc(8, low, high).int()) and got.dtype == x.dtype
    assert not waits


def test_a_confusion_matrix_waits_once_and_keeps_eagers_errors():
    def fn(guess, truth):
        return torch.bincount((truth * 3 + guess).flatten(), minlength=9).reshape(3, 3)

    guess, truth = picks(3, 4, 200), picks(3, 4, 200)
    with with_card(counted_entries=800):
        got, waits = counted(fn, guess, truth, options={})
        assert torch.equal(got, fn(guess, truth)) and waits == 1
        compiled = plugged(fn, options={})
        with pytest.raises(RuntimeError, match="non-negative"):
            compiled(guess - 1, truth)
        with pytest.raises(RuntimeError, match="9"):
            compiled(guess + 1, truth)
        assert torch.equal(compiled(guess, truth), got)


@slow
def test_one_graph_serves_any_ids():
    def fn(ids):
        return ids.bincount(minlength=4).cumsum(0)

    compiled, before = plugged(fn, dynamic=True), compilations()
    runs = [compare(compiled, fn, [picks(*sizes)]) for sizes in [(30, 90), (2, 7), (500, 40)]]
    assert "atomic_rows" in runs[0].templates and compilations() == before + 1


@slow
@pytest.mark.parametrize(
    ("id_type", "weight_type"),
    [(torch.uint8, None), (torch.int32, torch.float32), (torch.int64, torch.bfloat16)],
)
def test_what_reads_the_result_sees_eagers_dtype(id_type, weight_type):
    def fn(ids, weights):
        return torch.bincount(ids, weights=weights) * 2

    ids, weights = picks(256, 300, dtype=id_type), weight_type and rand(300, dtype=weight_type)
    ids[0] = 255
    got, waits = counted(fn, ids, weights)
    assert got.dtype == fn(ids, weights).dtype and waits == 1
    assert_matches(got, fn(ids, weights if weights is None else weights.double()))


@slow
def test_weights_are_summed_in_a_fixed_order_when_asked(deterministic):
    def fn(ids, weights):
        return ids.bincount(weights) + 1

    check(fn, picks(9, 300), rand(300), runs="sorted_segments", options={})


@slow
@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (lambda x: x.float().histc(4), FORCE, "give min and max"),
        (lambda x: x.float().histc(4, 0, 3), {}, "shared memory"),
        (lambda x: x[:9].bincount(), {}, "too small"),
        (lambda x: x[x > 1].bincount(), FORCE, "may be empty"),
    ],
)
def test_what_is_left_to_aten_has_a_reason(fn, options, reason):
    with with_card(counted_entries=20), report.collecting() as found:
        check(fn, picks(4, 20), runs=None, options=options)
    assert any(reason in site.reason for site in found.sites)
