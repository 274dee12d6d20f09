"""What backward computes again must be what forward saw."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    DEVICE,
    FORCE,
    Run,
    assert_matches,
    check,
    compare,
    generated_code,
    picks,
    pinned,
    plugged,
    rand,
)
from support.pass_checks import checked_passes
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from inductor_addplug import ops


def strongest(x, weight, src, dst):
    messages = F.silu(x[src] * weight + 0.3)
    index = dst[:, None].expand_as(messages)
    return torch.zeros_like(x).scatter_reduce(0, index, messages, "amax", include_self=False)


def weakest_with_self(x, weight, src, dst):
    return F.gelu(x).index_reduce(0, dst, (x * 0.37)[src], "amin") * weight[0]


def from_a_constant(x, weight, src, dst):
    index = dst[:, None].expand(-1, x.shape[1])
    return torch.full_like(x, 0.7).scatter_reduce(0, index, x[src] * weight, "amax")


def checkpointed(x, weight, src, dst):
    x = checkpoint(strongest, x, weight, src, dst, use_reentrant=False)
    return checkpoint(strongest, x + 0, weight, src, dst, use_reentrant=False)


def gradients(fn, *args):
    leaves = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return torch.autograd.grad(fn(*leaves).float().sum(), wanted)


def assert_finds_the_winners(fn, *args, **kwargs):
    with generated_code() as modules:
        got = gradients(plugged(fn, **kwargs), *args)
    assert "atomic_rows" in Run([], modules[0]).templates
    for ours, eager in zip(got, gradients(fn, *args), strict=True):
        assert_matches(ours, eager, slack=8)


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (strongest, torch.bfloat16),
        (strongest, torch.float32),
        (weakest_with_self, torch.float16),
        (from_a_constant, torch.bfloat16),
        (checkpointed, torch.float16),
    ],
)
def test_the_gradient_of_an_extreme_finds_its_winners(fn, dtype):
    args = rand(9, 4, dtype=dtype), rand(20, 1, dtype=dtype), picks(9, 20), picks(8, 20)
    assert_finds_the_winners(fn, *args)


def test_a_users_own_argmax_finds_its_winners():
    def fn(x, dst):
        messages = x.sin()
        top = x.new_zeros(5).scatter_reduce(0, dst, messages, "amax", include_self=False)
        return (messages == top[dst]).sum()

    assert (
        plugged(fn)(
            torch.linspace(0.1, 1.4, 10, device=DEVICE).half(), torch.arange(10, device=DEVICE) // 2
        )
        == 5
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_computed_base_shares_the_gradient_with_a_message_that_equals_it(dtype):
    def fn(x, base, index):
        return (base * 0.37).index_reduce(0, index, (x * 0.37)[index], "amin")

    x = picks(9, 17 * 9).view(17, 9).to(dtype)
    args = x, x.clone(), torch.arange(16, device=DEVICE)
    assert_finds_the_winners(fn, *args, options=pinned("Atomics"))


@pytest.mark.parametrize("update", ["index_add", "index_put"])
def test_a_twin_of_a_compared_value_may_be_updated_in_place(update):
    """The partitioner merges the twins after one of them has been stored for backward."""

    def fn(x, index):
        table, twin = x.clamp(-3, 3), x.clamp(-3, 3)
        spread = index[:, None].expand(-1, 9)
        tops = torch.zeros_like(x).scatter_reduce(0, spread, table[index], "amax")
        if update == "index_add":
            return twin.index_add(0, index, tops[index]) * 2
        return twin.index_put((index[:1],), tops[:1] + 1) * 2

    options = pinned("Atomics")
    check(fn, rand(5, 9), picks(5, 17), runs="atomic_rows", grad=True, slack=4, options=options)


def test_exact_messages_of_a_maximum_are_not_stored():
    def fn(x, weight, src, dst):
        index = dst[:, None].expand(-1, 4)
        return torch.zeros_like(x).scatter_reduce(0, index, x[src] * weight, "amax")

    args = rand(9, 4), rand(70, 1), picks(9, 70), picks(9, 70)
    run = check(fn, *args, runs="atomic_rows", grad=True)
    assert "((70, 4), (4, 1), torch.float32)" not in run.code.split("def get_args")[0]


def lookup(weight, table, src, dst):
    return table.new_zeros(20, table.shape[1]).index_add(0, dst, F.embedding(src, table) * weight)


TABLES = {
    "itself": lambda memory: memory,
    "chunk": lambda memory: memory.chunk(2, 1)[0],
    "diagonal": lambda memory: memory.view(20, 4, 4).diagonal(0, 1, 2),
    "derived": lambda memory: memory.unbind(1)[0][:, None] * memory,
}


@pytest.mark.parametrize(("table", "entries"), [*((name, 90) for name in TABLES), ("itself", 5)])
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "afterwards"])
def test_a_table_and_its_index_may_change_before_backward(table, entries, inside):
    def fn(weight, memory, src, dst):
        result = lookup(weight, TABLES[table](memory), src, dst)
        if inside:
            memory.mul_(0.5)
        return result

    weight, memory, src = rand(entries, 1).requires_grad_(), rand(20, 16), picks(20, entries)
    want = TABLES[table](memory)[src].sum(1, keepdim=True)
    with generated_code() as modules:
        result = plugged(fn)(weight, memory, src, picks(20, entries))
    memory.zero_(), src.zero_()
    assert_matches(torch.autograd.grad(result.sum(), weight)[0], want)
    assert "atomic_rows" in Run([], modules[0]).templates


def test_an_input_that_is_added_to_gathered_rows_may_change_before_backward():
    def fn(weight, table, offsets, src, dst):
        return weight.new_zeros(9).index_add(0, dst, weight * (table.cumsum(0)[src] + offsets))

    weight, table, offsets, src = rand(90).requires_grad_(), rand(9), rand(90), picks(9, 90)
    want = table.cumsum(0)[src] + offsets
    with generated_code() as modules:
        result = plugged(fn)(weight, table, offsets, src, picks(9, 90))
    offsets.zero_()
    assert_matches(torch.autograd.grad(result.sum(), weight)[0], want)
    assert "atomic_rows" in Run([], modules[0]).templates


def test_an_index_patched_over_an_expansion():
    def fn(table, index, patch, rows):
        patched = index[:, None].expand(30, 4).select_scatter(patch, 1, 2)
        columns = [table.index_add(0, patched[:, column], rows) for column in (1, 2)]
        return table.scatter_add(0, patched, rows), *columns

    torch.use_deterministic_algorithms(True)  # Equal indices would then share an ordering.
    check(
        fn, rand(9, 4), picks(9, 30), picks(9, 30), rand(30, 4), runs="sorted_segments", grad=True
    )


def test_a_second_derivative_of_cumprod_inside_the_graph():
    def fn(x):
        y = x * 2
        (slope,) = torch.autograd.grad(y.cumprod(1).sum(), y, create_graph=True)
        return slope * slope

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        x = rand(3, 5).requires_grad_()
        with generated_code() as modules:
            (got,) = gradients(plugged(fn), x)
    assert_matches(got, gradients(fn, x.double())[0], slack=10)
    assert all("row_walk" in Run([], module).templates for module in modules)


def test_cumprod_keeps_its_tangent():
    def fn(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, tangent).cumprod(1)).tangent

    x, tangent = rand(3, 5).requires_grad_(), rand(3, 5)
    assert_matches(plugged(fn)(x, tangent).detach(), fn(x, tangent).detach(), slack=10)


@pytest.mark.parametrize("combine", ["prod", "logsumexp", "gated"])
def test_scans_have_second_derivatives_and_tangents(combine):
    starts = torch.tensor([0, 0, 1, 0, 0], dtype=torch.bool)

    def fn(x, y):
        if combine == "gated":
            return ops.linear_recurrence(x, y, 0, reverse=True)
        return ops.scan(x * y, 0, combine, starts=starts)

    args = [torch.randn(5, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradgradcheck(fn, args)
    assert torch.autograd.gradcheck(fn, args, check_forward_ad=True, check_backward_ad=False)


def test_a_gather_that_backward_never_reads_saves_nothing():
    def fn(x, rate, index):
        gathered = rate.index_add(0, index, rate[index])
        return gathered, x.index_add(0, index[:3], torch.poisson((rate > 9).float()))

    x, rate = rand(3).requires_grad_(), rand(3)
    with generated_code() as modules:
        _, noisy = plugged(fn, options={**FORCE, "fallback_random": True})(x, rate, picks(3, 8))
    rate.zero_()
    assert torch.autograd.grad(noisy.sum(), x)[0].tolist() == [1, 1, 1]
    assert "atomic_rows" in Run([], modules[0]).templates


def test_a_complex_gather_is_left_to_the_partitioner():
    def fn(x, imaginary, src, dst):
        table = torch.zeros_like(x).index_add(0, dst, x[src])
        angles = torch.complex(table, imaginary)[src].angle()
        return torch.zeros_like(table).index_add(0, dst, angles * 0)

    x, imaginary = rand(3, 9, 4).transpose(0, 1).requires_grad_(), rand(9, 3, 4)
    with generated_code() as modules:
        total = plugged(fn, dynamic=True)(x, imaginary, picks(9, 30), picks(9, 30)).sum()
    assert not torch.autograd.grad(total, x)[0].any() and Run([], modules[0]).templates


def test_the_gradient_of_bags_is_summed_in_stages():
    def fn(table, ids):
        return F.embedding_bag(ids, table, mode="sum")

    check(fn, rand(2, 3), picks(2, 100, 8), runs="sorted_segments", grad=True, options={})


def test_a_saved_number_may_lend_its_memory_to_a_gradient_of_one_element():
    def fn(x, y, alpha):
        total = torch.add(x, y, alpha=alpha)
        return total[: total.size(0) // 4], total

    compiled = plugged(fn, dynamic=True)
    for size, alpha in (4, 0.5), (1, -0.25):
        y = rand(size).requires_grad_()
        sum(part.sum() for part in compiled(rand(size), y, alpha)).backward()
    assert y.grad.item() == -0.25


def test_a_saved_column_of_a_table_whose_width_changes():
    def fn(x, source, destination):
        table = F.embedding(source.new_zeros(len(x)), x).t().clamp(-3, 3)
        score = F.leaky_relu(table[:, :1][source] + table[:, -1:][destination])
        return table.new_zeros(3, 1).index_add(0, destination, score.exp())

    compiled = plugged(fn, dynamic=True)
    for width in (8, 16):
        run = compare(compiled, fn, (rand(width, 3), picks(3, 9), picks(3, 9)), grad=True, slack=9)
        assert run.templates or width == 16


def test_a_saved_slice_with_gaps_keeps_the_order_of_an_axis_of_size_one():
    def fn(x, base, index, weight):
        return base.index_add(1, index, x.relu()[:, :, ::8][:, index] * weight[index, None])

    with checked_passes():
        args = rand(5, 64, 4).transpose(0, 1), rand(64, 5, 1), picks(5, 2), rand(5)
        check(fn, *args, runs="atomic_rows", grad=True, dynamic=True, slack=4)


def test_a_saved_slice_keeps_the_order_of_its_axes():
    def fn(x, index):
        table = x[:, :, 2:]
        return table.index_add(0, index, table.sin() * table[index])

    with checked_passes():
        args = rand(1, 10, 3).transpose(1, 2), picks(1, 1)
        check(fn, *args, runs="atomic_rows", grad=True, dynamic=True, slack=4)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("reduce", ["amax", "mean"])
def test_index_reduce_without_self_into_a_transposed_base(reduce):
    def fn(base, index, rows):
        return base.t().index_reduce(0, index, rows, reduce, include_self=False).t().sin()

    run = compare(plugged(fn), fn, (rand(5, 9), picks(9, 20), rand(20, 5)), grad=True)
    assert run.templates


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.mT,
        lambda x: x[::2],
        lambda x: x[:1].expand(3, -1),
        lambda x: x[0, 0],
    ],
    ids=["dense", "transposed", "gaps", "expanded", "scalar"],
)
def test_index_fill_keeps_eagers_layout(view):
    def fn(x, index):
        return view(x).index_fill(0, index, 2.5), view(x).index_fill(-1, index, x[1, 1])

    compare(plugged(fn), fn, (rand(6, 5), picks(1, 1)), grad=True)
