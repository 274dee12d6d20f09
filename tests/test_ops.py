"""`inductor_addplug.ops`, in eager mode and compiled, against loops that spell out each meaning."""

import pytest
import torch
from support.harness import (
    DEVICE,
    FLOATS,
    INTEGERS,
    assert_matches,
    check,
    generated_code,
    picks,
    plugged,
    rand,
    skewed,
)

from inductor_addplug import library, monoids, ops


@pytest.fixture(params=["eager", "compiled", "dynamic"])
def way(request):
    """Wraps a function, and afterwards asserts that our kernels ran wherever they should."""
    with generated_code() as modules:
        if request.param == "eager":
            yield lambda fn: fn
        else:
            yield lambda fn: plugged(fn, dynamic=request.param == "dynamic")
    if request.param != "eager" or DEVICE == "cuda":
        assert "def triton_addplug" in "".join(modules)


def test_add_at_an_axis(way):
    x, y = rand(2, 3, 4, 5), rand(3, 4)
    got = way(lambda x, y: (ops.add(x, y, axis=1, alpha=2), ops.add(y, x, axis=1, alpha=0.5)))(x, y)
    torch.testing.assert_close(got, (x + 2 * y[:, :, None], y[:, :, None] + 0.5 * x))


def test_add_into_a_slice(way):
    x, y, room = rand(4, 70), rand(70), rand(6, 80)
    want = room.clone()
    want[1:5, 3:73] = x + y
    way(lambda x, y, out: ops.add(x, y, out=out))(x, y, room[1:5, 3:73])
    torch.testing.assert_close(room, want)


def test_add_into_memory_that_it_reads():
    x = rand(3000)
    want = x[:-1] + x[1:]
    torch.testing.assert_close(ops.add(x[:-1], x[1:], out=x[1:]), want)


ROW_DTYPES = [*FLOATS[1:], *INTEGERS[1:], torch.uint16, torch.uint32]


@pytest.mark.parametrize("dtype", ROW_DTYPES, ids=str)
def test_row_expand_add(way, dtype):
    block, wide = 32 // dtype.itemsize, torch.float64 if dtype.is_floating_point else torch.int64
    tile, column, blocks = (rand(5, n, dtype=dtype) for n in (45, 1, block))
    got = way(lambda t, c, b: (ops.row_expand_add(t, c), ops.row_expand_add(b, t)))(
        tile, column, blocks
    )
    tile, column, blocks = (t.cpu().to(wide) for t in (tile, column, blocks))
    for result, row in zip(got, (column, blocks.repeat(1, 6)[:, :45]), strict=True):
        assert result.dtype == dtype
        assert torch.equal(result.cpu().to(wide), (tile + row).to(dtype).to(wide))


def test_out_decides_which_operand_is_the_tile():
    column, block = rand(5, 1), rand(5, 8)
    torch.testing.assert_close(ops.row_expand_add(column, block), column + block)
    torch.testing.assert_close(
        ops.row_expand_add(column, block, out=rand(5, 1)), column + block[:, :1]
    )


def test_a_partial_tile_leaves_the_rest_alone(way):
    tile, block, room = rand(8, 32), rand(8, 8), rand(8, 32)
    want = room.clone()
    want[:5, :19] = (tile + block.repeat(1, 4))[:5, :19]
    way(lambda a, b, out: ops.row_expand_add(a, b, out=out))(
        tile[:5, :19], block[:5], room[:5, :19]
    )
    assert torch.equal(room, want)


def run_in_turn(target, index, value, order):
    target, found = target.cpu().clone(), torch.empty_like(value, device="cpu")
    for entry in order:
        found[entry] = target[index[entry]]
        target[index[entry]] += value[entry].cpu()
    return target, found


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_fetch_add_in_index_order(deterministic, dtype, shape):
    target, index, value = (
        rand(5, *shape, dtype=dtype),
        skewed(4, 40),
        rand(40, *shape, dtype=dtype),
    )
    want = run_in_turn(target, index.tolist(), value, range(40))
    for fn in (ops.fetch_add, plugged(ops.fetch_add)):
        updated = target.clone()
        found = fn(updated, index, value)
        assert torch.equal(updated.cpu(), want[0]) and torch.equal(found.cpu(), want[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_fetch_add_fits_one_serial_order(way, dtype):
    target, index = picks(9, 6, 3).to(dtype), picks(5, 60)
    value = (picks(3, 60, 3) + 1).to(dtype)  # positive, so what an entry found gives its turn
    updated = target.clone()
    found = way(ops.fetch_add)(updated, index, value).cpu()
    want = run_in_turn(target, index.tolist(), value, found[:, 0].argsort().tolist())
    assert torch.equal(updated.cpu(), want[0]) and torch.equal(found, want[1])


def test_fetch_add_hands_out_each_slot_once(way):
    def route(counters, expert, token):
        slot = ops.fetch_add(counters, expert, 1)
        return token.new_full((4, 700), -1).index_put((expert, slot), token)

    counters, expert = torch.zeros(4, dtype=torch.int32, device=DEVICE), skewed(4, 700)
    table = way(route)(counters, expert, torch.arange(700, device=DEVICE))
    assert torch.equal(counters.long(), expert.bincount(minlength=4))
    for number, row in enumerate(table):
        assert torch.equal(
            row[: counters[number]].sort().values, (expert == number).nonzero()[:, 0]
        )


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("entries", [1, 3])
def test_fetch_add_with_one_index_value(entries, dtype):
    target, index = torch.full((1,), 5, dtype=dtype, device=DEVICE), picks(1, 1).expand(entries)
    found = ops.fetch_add(target, index, 2)
    assert sorted(found.tolist()) == [5, 7, 9][:entries] and target.item() == 5 + 2 * entries


def test_fetch_add_with_no_entries():
    assert ops.fetch_add(rand(4, 3), picks(4, 0), 1.0).shape == (0, 3)


def scan_by_loop(x, join, first, reverse, exclusive, starts):
    """Along the first axis."""
    result, state = torch.empty_like(x), None
    for step in reversed(range(len(x))) if reverse else range(len(x)):
        fresh = torch.tensor(True) if state is None else starts[step]
        before = (
            torch.full_like(x[step], first) if state is None else state.masked_fill(fresh, first)
        )
        state = torch.where(fresh, x[step], join(before, x[step]))
        result[step] = before if exclusive else state
    return result


@pytest.mark.parametrize("combine", monoids.OPERATORS)
@pytest.mark.parametrize(("reverse", "exclusive"), [(False, True), (True, False), (True, True)])
def test_named_scans(way, combine, reverse, exclusive):
    x, starts = rand(37, 6), rand(37, 6) > 1.2
    x[9, 0] = torch.nan
    options = {"reverse": reverse, "exclusive": exclusive}
    got = way(lambda x, s: ops.scan(x, 0, combine, starts=s, **options))(x, starts)
    first = monoids.identity_of(combine, x.dtype)
    assert_matches(
        got,
        scan_by_loop(
            x.cpu().double(),
            getattr(torch, monoids.OPERATORS[combine]),
            first,
            reverse,
            exclusive,
            starts.cpu(),
        ),
    )


def test_a_tuple_keeps_its_dtypes_in_one_launch():
    def fn(x, n, starts):
        return ops.scan((x, n), -1, "min", exclusive=True, starts=starts)

    run = check(
        fn,
        rand(3, 50, dtype=torch.bfloat16),
        rand(3, 50, dtype=torch.int64),
        rand(50) > 1,
        runs="row_walk",
    )
    assert len(run.kernels) == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_by_a_function(way, reverse):
    def combine(earlier, later):
        return earlier[0] * 0 + later[0], earlier[1] + later[1]  # the latest value, and a count

    def fn(x, n, starts):
        return ops.scan(
            (x, n), 1, combine, reverse=reverse, exclusive=True, starts=starts, identity=(0.0, 0)
        )

    x, n, starts = rand(3, 21, 4), picks(9, 3, 21, 4, dtype=torch.int32), rand(21) > 1
    latest, count = way(fn)(x, n, starts)
    assert (latest.dtype, count.dtype) == (x.dtype, n.dtype)
    for got, source, join in [(latest, x, lambda a, b: b), (count, n, torch.add)]:
        want = scan_by_loop(source.cpu().movedim(1, 0), join, 0, reverse, True, starts.cpu())
        assert torch.equal(got.cpu(), want.movedim(0, 1))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dim", [1, 2])
def test_linear_recurrence(way, dim, reverse):
    gate, x, initial = torch.rand(1, 19, 19, device=DEVICE), rand(2, 19, 19), rand(2, 19)
    got = way(lambda g, x, h: ops.linear_recurrence(g, x, dim, initial=h, reverse=reverse))(
        gate, x, initial
    )
    state, want = initial.double(), torch.empty_like(x, dtype=torch.float64)
    for step in reversed(range(19)) if reverse else range(19):
        state = gate.select(dim, step) * state + x.select(dim, step)
        want.select(dim, step).copy_(state)
    assert_matches(got, want)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("dim", "template"), [(1, "column_walk"), (2, "row_walk")])
def test_the_backward_of_a_recurrence_is_one_launch(dim, template, reverse):
    gate = torch.rand(2, 70, 32, device=DEVICE)
    run = check(
        lambda g, x: ops.linear_recurrence(g, x, dim, reverse=reverse),
        gate,
        rand(2, 70, 32),
        runs=template,
        grad=True,
    )
    assert len(run.kernels) == 2


STARTS = torch.tensor([0, 0, 1, 0, 0, 1], dtype=torch.bool)
DIFFERENTIABLE = {
    "add": lambda x, y: ops.add(x, y[:, 0], axis=0, alpha=3),
    "row_expand_add": lambda x, y: ops.row_expand_add(x.float(), y[:, :1].float()).double(),
    "recurrence": lambda x, y: ops.linear_recurrence(x, y, 0, initial=y[2], reverse=True),
    "function": lambda x, y: ops.scan((x, y), 0, lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]))[1],
    **{
        name: lambda x, y, name=name: ops.scan(
            x * y, 0, name, reverse=True, starts=STARTS.to(x.device)
        )
        for name in monoids.OPERATORS
    },
    "exclusive": lambda x, y: ops.scan(x + y, 1, "prod", exclusive=True),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    fn = DIFFERENTIABLE[name]
    x, y = (torch.randn(6, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(
        fn, (x, y), eps=1e-3 if name == "row_expand_add" else 1e-6, atol=1e-3
    )
    template = (
        "flat_tiles" if "add" in name else "row_walk" if name == "exclusive" else "column_walk"
    )
    check(
        fn,
        x.detach().to(DEVICE),
        y.detach().to(DEVICE),
        runs=template,
        grad=True,
        slack=1e6 if "row" in name else 100,
    )


def test_the_operators_are_registered_correctly():
    x, index = rand(5, 4).requires_grad_(), picks(5, 7)
    torch.library.opcheck(library.scan, (x, 1, "sum", rand(5, 4), rand(5, 4) > 0, True, False))
    torch.library.opcheck(library.rank, (x.detach(), index))
    torch.library.opcheck(library.replay, (x.detach(), index, rand(7, 4)))


ERRORS = [
    (lambda: ops.add(rand(2, 3), rand(3), axis=2), IndexError, "`axis` must lie between 0 and 1"),
    (lambda: ops.add(rand(2, 3), rand(3), axis=0), ValueError, "must broadcast at axis=0"),
    (lambda: ops.add(rand(2), [1.0]), TypeError, "`y` must be a tensor"),
    (lambda: ops.add(rand(2), rand(2).to("meta")), ValueError, "`y` must be on the device"),
    (lambda: ops.add(rand(2), rand(2), out=rand(3)), ValueError, r"`out` must have shape \(2,\)"),
    (lambda: ops.add(rand(2), rand(2), out=picks(2, 2)), TypeError, "`out` must be able to hold"),
    (lambda: ops.add(picks(2, 2), picks(2, 2), alpha=0.5), TypeError, "`alpha` must be an integer"),
    (lambda: ops.row_expand_add(rand(2, 9), rand(2, 3)), ValueError, "1 or 8 columns"),
    (lambda: ops.row_expand_add(rand(2, 9), rand(3, 1)), ValueError, "`b` must have .* rows"),
    (lambda: ops.row_expand_add(rand(2, 9), rand(2, 1).half()), TypeError, "`b` must have dtype"),
    (lambda: ops.row_expand_add(rand(2, 9), rand(2, 1), out=rand(2, 4)), ValueError, "`out` must"),
    (lambda: ops.fetch_add(rand(4), rand(2), 1), TypeError, "`index` must have dtype"),
    (lambda: ops.fetch_add(rand(4, 3), picks(4, 2), rand(2)), ValueError, "`value` must broadcast"),
    (lambda: ops.fetch_add(picks(2, 4), picks(4, 2), 0.5), TypeError, "`value` must be"),
    (lambda: ops.fetch_add(rand(4).requires_grad_(), picks(4, 2), 1), RuntimeError, "no gradient"),
    (lambda: ops.fetch_add(torch.ones(4), torch.tensor([-1]), 1), IndexError, "out of bounds"),
    (lambda: ops.fetch_add(rand(1).expand(4), picks(4, 2), 1), RuntimeError, "not be expanded"),
    (lambda: ops.scan(rand(4), 1), IndexError, "`dim` must be an axis"),
    (lambda: ops.scan(rand(4), 0, "mean"), ValueError, "`combine` must be .* logsumexp"),
    (lambda: ops.scan((rand(4), rand(5)), 0), ValueError, r"`xs\[1\]` must have shape"),
    (lambda: ops.scan(picks(2, 4), 0, "logsumexp"), TypeError, "`xs` must have dtype"),
    (lambda: ops.scan(rand(4), 0, torch.add, exclusive=True), ValueError, "`identity` must be"),
    (lambda: ops.scan(rand(4), 0, starts=rand(4)), TypeError, "`starts` must have dtype"),
    (lambda: ops.linear_recurrence(rand(3), rand(4), 0), ValueError, "`gate` must broadcast"),
    (
        lambda: ops.linear_recurrence(rand(2, 4), rand(2, 4), 1, initial=rand(4)),
        ValueError,
        "`initial`",
    ),
]


@pytest.mark.parametrize(("call", "kind", "message"), ERRORS, ids=[error[2] for error in ERRORS])
def test_errors_name_the_argument(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("reverse", [False, True])
def test_packed_recurrences_are_those_of_each_sequence(way, reverse):
    lengths = [4, 1, 70, 9]
    edges = torch.tensor(lengths).cumsum(0)
    starts = torch.zeros(sum(lengths), dtype=torch.bool, device=DEVICE)
    starts[edges - 1 if reverse else edges[:-1]] = True

    def packed(gate, x, initial):
        return ops.linear_recurrence(gate, x, 1, initial=initial, reverse=reverse, starts=starts)

    def loop(gate, x, initial):
        states, state = [None] * len(starts), initial
        for time in range(len(starts))[:: -1 if reverse else 1]:
            states[time] = state = gate[:, time] * (initial if starts[time] else state) + x[:, time]
        return torch.stack(states, 1)

    def with_gradients(fn, *args):
        leaves = [arg.detach().requires_grad_() for arg in args]
        result = fn(*leaves)
        return result.detach(), *torch.autograd.grad(result.square().sum(), leaves)

    args = rand(2, len(starts), 1).sigmoid(), rand(2, len(starts), 5), rand(5)
    exact = with_gradients(loop, *(arg.double() for arg in args))
    for got, want in zip(with_gradients(way(packed), *args), exact, strict=True):
        assert_matches(got, want, slack=10)


def test_an_infinite_state_stays_in_its_own_sequence(way):
    x = torch.tensor([1, torch.inf, 1, 1, 1], device=DEVICE)
    starts = torch.tensor([0, 0, 0, 1, 0], dtype=torch.bool, device=DEVICE)
    got = way(lambda gate, x: ops.linear_recurrence(gate, x, 0, starts=starts))(x.new_ones(5), x)
    assert got.tolist() == [1, torch.inf, torch.inf, 1, 2]


def test_a_scan_function_may_use_an_outside_tensor_of_any_layout():
    def fn(x, ceiling):
        return ops.scan(x, 2, lambda a, b: a.maximum(b).minimum(ceiling))

    check(fn, rand(3, 4, 9), rand(1, 4, 3).permute(2, 1, 0), runs="row_walk", dynamic=True)


@pytest.mark.skipif(DEVICE == "cpu", reason="on a CPU the reference is all there is")
def test_under_another_backend_the_first_reference_warns():
    library._warn_of_references.cache_clear()
    compiled = torch.compile(lambda x: ops.scan(x, 0), backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="backend='addplug'") as caught:
        compiled(rand(9)), compiled(rand(9))
    assert sum("plain reference" in str(warning.message) for warning in caught) == 1


def test_fetch_add_into_a_single_float():
    def fn(total, index, values):
        return ops.fetch_add(total, index, values), total[index].sum()

    args = torch.full((1,), 2.0, device=DEVICE), picks(1, 73), rand(73).sign()
    check(fn, *args, runs="serial_fetch_add", dynamic=True)
