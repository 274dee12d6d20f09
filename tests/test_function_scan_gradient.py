"""The gradient of `associative_scan`, against a step-by-step loop in float64."""

import functools
import re

import pytest
import torch
from support.harness import DEVICE, Run, compilations, generated_code, plugged, rand
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from inductor_addplug import ops
from inductor_addplug.passes.function_scan_gradient import scan_with_gradient
from inductor_addplug.versions import is_before


def affine(a, b, c, d):
    return [a * c, b * c + d]


def complex_product(a, b, c, d):
    """Each value reads the other."""
    return [a * c - b * d, a * d + b * c]


def matrix_product(a, b, c, d, e, f, g, h):
    return [a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h]


def online_softmax(peak, total, new_peak, new_total):
    """One value reads the other, and is not read by it."""
    top = torch.maximum(peak, new_peak)
    return [top, total * (peak - top).exp() + new_total * (new_peak - top).exp()]


def keep_first(a, b):
    return [a.clone()]


def keep_last(a, b):
    return [b.clone()]


FUNCTIONS = [affine, complex_product, matrix_product, online_softmax, keep_first, keep_last]


def operands(combine, *shape):
    return [0.7 * rand(*shape).tanh() for _ in range(combine.__code__.co_argcount // 2)]


def scan(combine, xs):
    if torch.compiler.is_compiling():
        return torch.ops.higher_order.associative_scan(combine, list(xs), ())
    states = [[x[0] for x in xs]]
    for time in range(1, len(xs[0])):
        states.append(combine(*states[-1], *(x[time] for x in xs)))
    return [torch.stack(values) for values in zip(*states, strict=True)]


def gradients(fn, args):
    leaves = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    results = fn(*leaves)
    weights = [torch.arange(r.numel(), device=DEVICE).view(r.shape) % 5 - 1.5 for r in results]
    loss = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
    floats = [leaf for leaf in leaves if leaf.requires_grad]
    return torch.autograd.grad(loss, floats, materialize_grads=True)


def assert_gradients_match(fn, *args, compiled=None, tolerance=1e-5):
    got = gradients(compiled or plugged(fn), args)
    want = gradients(fn, [arg.double() if arg.is_floating_point() else arg for arg in args])
    for ours, exact in zip(got, want, strict=True):
        allowed = tolerance * max(exact.abs().max().item(), 1)
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=allowed)


@pytest.mark.parametrize("combine", FUNCTIONS)
def test_gradients_are_those_of_a_loop(combine):
    with generated_code() as modules:
        assert_gradients_match(lambda *xs: scan(combine, xs), *operands(combine, 11, 3))
    forward, backward = modules
    assert "def triton_addplug" in forward
    assert "def triton_addplug" in backward or combine is keep_last


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_reversed_recurrence_takes_one_scan_and_linear_memory(dtype, tolerance):
    def fn(gate, x):
        xs = [one.movedim(1, 0).flip(0) for one in (gate, x)]
        return [scan(affine, xs)[1].flip(0).movedim(0, 1)]

    args = [one.to(dtype) for one in operands(affine, 2, 37, 3)]
    with generated_code() as modules:
        assert_gradients_match(fn, *args, tolerance=tolerance)
    assert modules[1].count("_walk_0.run(") == 1 and "_walk_1" not in modules[1]
    assert "37, 37" not in modules[1]


def test_the_values_of_a_state_may_broadcast():
    gate, x = operands(affine, 9, 4, 3)
    assert_gradients_match(lambda *xs: scan(affine, xs), gate[:, :, :1].clone(), x)


def test_a_state_may_hold_flags():
    def segmented(total, began, x, begins):
        return [torch.where(begins, x, total * x), began | begins]

    assert_gradients_match(lambda *xs: scan(segmented, xs)[:1], rand(9, 4), rand(9, 4) > 0.5)


def test_one_graph_serves_every_length():
    def fn(gate, x):
        return scan(affine, [gate, x])

    compiled, before = plugged(fn, dynamic=None), compilations()
    for length in (5, 9, 2, 21):  # The second makes the length dynamic.
        assert_gradients_match(fn, *operands(affine, length, 4), compiled=compiled)
    # Later releases of Dynamo fix the length themselves, before the plugin sees the graph.
    assert compilations() - before == (2 if is_before("torch", "2.12") else 4)
    assert_gradients_match(fn, *operands(affine, 1, 4), compiled=compiled)


@pytest.mark.parametrize("is_selective", [False, True])
def test_under_activation_checkpointing(is_selective):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    options = {"use_reentrant": False} | ({"context_fn": contexts} if is_selective else {})

    def fn(gate, x):
        return [checkpoint(lambda *xs: scan(affine, xs)[1].sin(), gate, x, **options)]

    assert_gradients_match(fn, *operands(affine, 9, 4))


@pytest.mark.skipif(is_before("torch", "2.16"), reason="older releases of Dynamo refuse it")
def test_a_function_may_close_over_a_tensor():
    def fn(x):
        return scan(lambda a, b: [torch.minimum(a + b, ceiling.to(a.dtype))], [x.abs()])

    ceiling = rand(4).abs() + 3
    assert_gradients_match(fn, rand(9, 4))


@pytest.mark.parametrize("combine", FUNCTIONS[:4])
def test_second_derivatives(combine):
    xs = [x.double().cpu().requires_grad_() for x in operands(combine, 3, 1)]
    assert torch.autograd.gradgradcheck(
        lambda *xs: scan_with_gradient(combine, xs, ()), xs, fast_mode=True
    )


def test_an_outside_tensor_gets_its_gradient():
    def fn(x, factor):
        return scan_with_gradient(lambda a, b, c: [a + b + c * a * b], [x], [factor])

    args = [one.double().cpu().requires_grad_() for one in (rand(5, 2), rand(2))]
    assert torch.autograd.gradcheck(fn, args)


def by_ops(combine, xs, **keywords):
    return ops.scan(tuple(xs), 1, lambda a, b: combine(*a, *b), **keywords)


def einstein_sum(x, limit):
    """It closes over two views of one tensor, and over a size, and holds its operands' shape."""
    low, high = limit.abs() + 2

    def combine(a, b):
        return [(a + b) / (b.new_ones(b.shape) + a * b / (low * high * x.size(2)))]

    return by_ops(combine, [x.tanh()], reverse=True)


@pytest.mark.parametrize("combine", [affine, complex_product, keep_last])
@pytest.mark.slow
def test_ops_scan_has_one_graph_for_every_length(combine):
    def fn(*xs):
        return by_ops(combine, xs)

    compiled, before = plugged(fn, dynamic=True), compilations()
    with generated_code() as modules:
        for length in (5, 37):
            assert_gradients_match(fn, *operands(combine, 2, length, 3), compiled=compiled)
    assert compilations() - before == 1 and Run([], modules[0]).templates.count("column_walk") == 1


@pytest.mark.parametrize(
    "backend", ["addplug", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_ops_scan_gives_outside_tensors_their_gradients(backend):
    compiled = torch.compile(einstein_sum, backend=backend, fullgraph=True)
    assert_gradients_match(einstein_sum, rand(2, 6, 3), rand(2, 3), compiled=compiled)


def test_a_scan_that_backward_repeats_keeps_its_own_outside_values():
    def fn(x, factor):
        def scan(x):
            return by_ops(lambda a, b: [a + b + a * b * factor.tanh()], [x.tanh() / 4])[0].sin()

        return [checkpoint(scan, x, use_reentrant=False)]

    assert_gradients_match(fn, rand(2, 6, 3), rand(3))


def test_a_gradient_reaches_a_result_through_earlier_states():
    def fn(x, other):
        first = by_ops(lambda a, b, c, d: [a + c, b + d + a * c], [x, other.detach()])[1]
        return by_ops(lambda a, b: [a * b], [first.tanh()])

    assert_gradients_match(fn, rand(2, 6), rand(2, 6))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_scan_keeps_its_gradient(strict):
    class Model(torch.nn.Module):
        def forward(self, x, limit):
            return einstein_sum(x, limit)

    args = rand(2, 6, 3).requires_grad_(), rand(2, 3).requires_grad_()
    exported = torch.export.export(Model(), args, strict=strict)
    assert not re.search("addplug_traced_scan|dynamo_bypassing_wrapper", str(exported.graph))
    assert_gradients_match(einstein_sum, *args, compiled=exported.module())


@pytest.mark.parametrize("detached", [False, True])
def test_the_result_of_ops_scan_can_be_updated_in_place(detached):
    def fn(x, factor):
        def combine(a, b):
            return [a + b + a * b * (factor.detach() if detached else factor).tanh()]

        (y,) = by_ops(combine, [x.detach().tanh() / 4])
        assert y.requires_grad != detached
        return [y.mul_(2) + x * factor.sum()]

    assert_gradients_match(fn, rand(2, 6, 3), rand(3))


def test_ops_scan_needs_no_gradient_for_what_its_function_detaches():
    def fn(x, limit):
        return by_ops(lambda a, b: [a.maximum(b).minimum(limit.detach())], [x])[0]

    args = rand(2, 6, 3), rand(3).requires_grad_()
    result = plugged(fn)(*args)
    assert not result.requires_grad
    torch.testing.assert_close(result, fn(*args))
