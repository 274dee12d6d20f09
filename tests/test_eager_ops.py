"""`ops` in eager mode on a device, where they compile themselves but must not behave so."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import DEVICE, Run, assert_matches, compilations, generated_code, picks, rand
from torch.utils.flop_counter import FlopCounterMode

from inductor_addplug import ops
from inductor_addplug.ops import _eager


@pytest.fixture(autouse=True)
def the_interpreter_counts_as_a_device(monkeypatch):
    monkeypatch.setattr(_eager, "DEVICE_TYPES", (DEVICE,))
    _eager._compiled.cache_clear()


def on_the_cpu(fn, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_eager, "DEVICE_TYPES", ())
        return fn(*(arg.cpu().double() for arg in args))


def test_a_graph_can_be_kept_and_differentiated_twice():
    def fn(gate, x):
        leaves = gate.requires_grad_(), x.requires_grad_()
        plain = torch.autograd.grad(ops.linear_recurrence(*leaves, 1).sum(), leaves)
        loss = ops.add(ops.linear_recurrence(*leaves, 1), x).pow(2).sum()
        kept = torch.autograd.grad(loss, leaves, retain_graph=True)
        slope, _ = torch.autograd.grad(loss, leaves, create_graph=True)
        return *plain, *kept, *torch.autograd.grad(slope.sum(), leaves)

    args = rand(3, 9).sigmoid(), rand(3, 9)
    want = on_the_cpu(fn, *args)
    with generated_code() as modules:
        for got, exact in zip(fn(*args), want, strict=True):
            assert_matches(got, exact, slack=10)
    assert all(Run([], module).kernels[0].startswith("triton_addplug") for module in modules[:2])


def test_a_function_gives_gradients_to_what_it_closes_over():
    def fn(x, ceiling):
        ceiling.requires_grad_()
        capped = ops.scan(x, 1, lambda a, b: torch.minimum(a + b, ceiling))
        return torch.autograd.grad(capped.sum(), ceiling)[0]

    args = rand(3, 9).abs(), rand(3, 1).abs() + 3
    assert_matches(fn(*args), on_the_cpu(fn, *args))


def test_first_calls_in_threads():
    x = rand(6, 10)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda dim: ops.scan(x, dim % 2), range(4)))
    for dim, result in enumerate(results):
        assert_matches(result, x.double().cumsum(dim % 2))


def test_a_dispatch_mode_in_another_thread_is_not_ours():
    x, mode = rand(6, 10), FlopCounterMode(display=False)
    with ThreadPoolExecutor(1) as other, generated_code() as modules:
        other.submit(mode.__enter__).result()
        try:
            assert_matches(ops.add(x, x), 2 * x.double())
        finally:
            other.submit(mode.__exit__, None, None, None).result()
    assert "def triton_addplug" in "".join(modules)


def test_integers_share_a_graph():
    x, before = picks(9, 30), compilations()
    for number in range(2, 8):
        assert torch.equal(ops.add(x, x, alpha=number), x * (number + 1))
    assert compilations() - before == 2


def test_kernels_run_again_after_a_dispatch_mode():
    x = rand(6, 10)
    with FlopCounterMode(display=False):
        first = ops.scan(x, 0, "min")
    with generated_code() as modules:
        assert torch.equal(ops.scan(x, 0, "min"), first)
    assert Run([], "".join(modules)).templates == ["column_walk"]
