"""Sorting a scatter's entries, and the sums over hubs, sorted indices and saved orderings."""

from unittest.mock import patch

import pytest
import torch
from support.harness import (
    DEVICE,
    Run,
    assert_matches,
    check,
    compare,
    generated_code,
    picks,
    pinned,
    plugged,
    rand,
    skewed,
    with_card,
)

from inductor_addplug import ops
from inductor_addplug.graph.size_nodes import as_arguments
from inductor_addplug.scatter.sort import nodes
from inductor_addplug.scatter.sort.layout import FAN_IN, PIECE

SEGMENTS = pinned("Segments")
both_sorts = pytest.mark.parametrize("sort", ["counting_sort", "radix_sort"])


@pytest.fixture
def mode(sort):
    torch.use_deterministic_algorithms(sort == "radix_sort")


def add_rows(base, index, rows):
    return base.index_add(0, index, rows)


def shuffled(lengths):
    index = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))
    return index[torch.randperm(len(index), device=DEVICE)]


@both_sorts
def test_rows_of_every_length_round_a_piece_and_a_group(sort, mode):
    def fn(base, index, rows):
        spread = index[:, None].expand_as(rows)
        return add_rows(base, index, rows), base.scatter_reduce(0, spread, rows, "mean")

    group = PIECE * FAN_IN
    lengths = [0, 1, 2 * PIECE - 1, 2 * PIECE, 5, 3 * PIECE - 1, group, 0, group + PIECE, 13, 21]
    index = shuffled(lengths)
    args = rand(len(lengths), 5).double(), index, rand(len(index), 5).double()
    run = check(fn, *args, runs=sort, options=SEGMENTS)
    assert run.templates == [sort, "sorted_segments"]
    assert len(run.kernels) == 3


def test_a_hub_climbs_three_levels():
    entries = PIECE * FAN_IN**2 + 3 * PIECE
    args = picks(9, 3, 1), picks(1, entries) + 1, picks(9, entries, 1)
    check(add_rows, *args, runs="sorted_segments", options=SEGMENTS)


@both_sorts
def test_an_index_that_is_sorted_but_for_one_entry(sort, mode):
    compiled = plugged(add_rows, options=SEGMENTS)
    for place in (None, 1, 1023, 1024, 2099):
        index = torch.arange(2100, device=DEVICE) // 30 + 1
        if place:
            index[place] = 0
        args = picks(9, 72, 2), index, picks(9, 2100, 2)
        run = compare(compiled, add_rows, args)
        assert place or sort in run.templates


@both_sorts
@with_card(sm_count=1, counting_programs_per_sm=1, radix_programs_per_sm=2)
def test_a_sort_finishes_on_a_card_that_holds_one_program(sort, mode):
    args = picks(9, 700, 2), skewed(700, 3000), picks(9, 3000, 2)
    check(add_rows, *args, runs=sort, options=SEGMENTS)


@pytest.mark.parametrize(
    ("rows", "entries"), [(1, 5), (2, 256), (256, 513), (257, 700), (2**10 + 1, 600)]
)
def test_the_radix_sort_is_stable(deterministic, rows, entries):
    def slots(index):
        return ops.fetch_add(index.new_zeros(rows), index, 1)

    index = torch.cat([picks(rows, entries // 2), skewed(rows, entries - entries // 2)])
    index[[0, -1]] = rows - 1
    check(slots, index, runs="radix_sort")


@pytest.mark.parametrize(("rows", "passes"), [(20, 1), (300, 2), (2**16 + 1, 3)])
@with_card(long_radix_sort_entries=0)
def test_a_long_radix_sort_takes_two_launches_a_pass(deterministic, rows, passes):
    def fn(x, src, dst):
        return ops.fetch_add(dst.new_zeros(rows), dst, 1), x.index_add(0, dst, x[src])

    args = rand(rows, 2), picks(rows, 2100), skewed(rows, 2100)
    run = check(fn, *args, runs="radix_lists", options=SEGMENTS, slack=9)
    assert run.templates[: 2 * passes] == ["radix_upsweep", "radix_downsweep"] * passes
    # Only the first upsweep has a kernel to itself.
    assert len(set(run.kernels[1 : 2 * passes])) == min(passes, 2)


@with_card(long_radix_sort_entries=0, single_launch_entries=0)
def test_a_long_radix_sort_of_touched_rows():
    args = rand(1200, 3).half(), skewed(1200, 200), rand(200, 3).half()
    args[1][:70] = 7
    check(lambda table, *update: table.index_add_(0, *update), *args, runs="radix_lists")


@pytest.mark.slow
def test_the_radix_sort_takes_more_passes_when_the_rows_grow(deterministic):
    def update(base, index, rows):
        return base.index_add_(0, index, rows)

    compiled = plugged(update, dynamic=True)
    for number, rows in enumerate([200, 256, 257, 65_537]):
        index = torch.tensor([rows - 1, 0, rows // 2, rows - 1, 1], device=DEVICE).repeat(7)
        run = compare(compiled, update, (rand(rows, 2), index, rand(35, 2)))
        assert run.templates == ([] if number else ["radix_sort", "sorted_segments"])


def test_a_repeatable_sum_does_not_depend_on_its_tile(deterministic):
    index, rows = skewed(5, 1500), rand(1500, 40)
    wide = check(add_rows, rand(5, 40) * 0, index, rows, runs="radix_sort", options=SEGMENTS)
    args = rand(5, 3) * 0, index, rows[:, :3]
    narrow = check(add_rows, *args, runs="radix_sort", options=SEGMENTS)
    assert torch.equal(wide.outputs[0][:, :3], narrow.outputs[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_sort_carries_what_each_entry_gathers(dtype):
    def fn(x, src, dst, weight, mask):
        message = x[src] * weight[:, None] - x[dst - 9]
        return torch.zeros_like(x).index_add(0, dst, message.where(mask[:, None], 1))

    edges = picks(9, 80), picks(9, 80), -rand(80, dtype=dtype), rand(80) > 0
    run = check(fn, rand(9, 8, dtype=dtype), *edges, runs="counting_sort", options=SEGMENTS)
    assert len(run.kernels) == 3


def test_weights_that_need_the_ordering_are_not_carried():
    def fn(x, src, dst):
        degree = x.new_zeros(9).index_add(0, dst, x.new_ones(80))
        return torch.zeros_like(x).index_add(0, dst, x[src] / degree[dst, None])

    run = check(fn, rand(9, 8), picks(9, 80), picks(9, 80), runs="counting_sort", options=SEGMENTS)
    assert run.templates == ["counting_sort", "sorted_segments"]


def test_a_scatter_that_wraps_shares_the_sort_of_one_that_does_not():
    def fn(base, index, rows):
        return base.index_put((index,), rows, True), add_rows(base, index, rows * 2)

    args = rand(9, 4), picks(9, 50), rand(50, 4)
    assert (
        check(fn, *args, runs="counting_sort", options=SEGMENTS).templates.count("counting_sort")
        == 1
    )
    if DEVICE == "cpu":  # On a GPU, a failed check ends the process.
        with pytest.raises(Exception, match="out of bounds"):
            plugged(fn, options=SEGMENTS)(args[0], args[1] - 1, args[2])


def test_the_sorts_of_a_graph_zero_their_counters_in_one_launch():
    def fn(base, first, second, rows):
        return add_rows(base, first, rows), add_rows(base[:7], second, rows[:150])

    args = rand(9, 4), skewed(9, 300), skewed(7, 150), rand(300, 4)
    assert len(check(fn, *args, runs="counting_sort", options=SEGMENTS).kernels) == 5


LENGTHS = [3, 0, 70, 1, 0, 6]
# How the index is made, whether a negative one wraps, and whether it is known to be sorted.
INDICES = {
    "repeated": (lambda n, i: torch.repeat_interleave(n, output_size=80), True, True),
    "sorted": (lambda n, i: i.sort().values, False, True),
    "flags": (lambda n, i: (i == 0).cumsum(0), True, True),
    "flags_from_zero": (lambda n, i: (i <= i[0]).cumsum(0) - 1, False, True),
    "flags_that_wrap": (lambda n, i: (i > i[0]).cumsum(0) - 1, True, False),
    "sorted_that_wraps": (lambda n, i: (i - 3).sort().values, True, False),
    "descending": (lambda n, i: i.sort(descending=True).values, False, False),
    "permutation": (lambda n, i: i.sort(stable=True).indices, False, False),
    "signed_steps": (lambda n, i: (i - 2).cumsum(0).clamp(0, 80), False, False),
    "searched": (lambda n, i: torch.searchsorted(n.cumsum(0), i), False, False),
}


@pytest.mark.parametrize("name", INDICES)
def test_only_an_index_that_must_be_sorted_is_taken_as_sorted(name):
    make, wraps, is_sorted = INDICES[name]

    def fn(base, lengths, ids, rows):
        index = make(lengths, ids)
        return base.index_put((index,), rows, True) if wraps else add_rows(base, index, rows)

    args = rand(81, 2), torch.tensor(LENGTHS, device=DEVICE), picks(6, 80), rand(80, 2)
    with patch.object(nodes, "plan_sort", wraps=nodes.plan_sort) as planned:
        check(fn, *args, runs="counting_sort", options=SEGMENTS)
    assert planned.call_args.args[0].is_sorted == is_sorted


def test_a_repeatable_sum_over_a_sorted_index_takes_no_radix_sort(deterministic):
    def fn(base, index, rows):
        return add_rows(base, index.sort().values, rows)

    check(fn, rand(9, 4), skewed(9, 1100), rand(1100, 4), runs="counting_sort", options=SEGMENTS)


@both_sorts
def test_an_ordering_of_64_bits(sort, mode):
    args = rand(9, 4), skewed(9, 1100), rand(1100, 4)
    with patch.object(nodes, "index_type", return_value=torch.int64):
        check(add_rows, *args, runs=sort, options=SEGMENTS, slack=9)


def test_an_exported_size_that_only_follows_from_a_symbol():
    class Model(torch.nn.Module):
        def forward(self, base, index, rows):
            return add_rows(base, index, rows)

    args, pairs = (rand(9, 4), picks(9, 50), rand(50, 4)), 2 * torch.export.Dim("pairs", max=999)
    exported = torch.export.export(Model(), args, dynamic_shapes=({}, {0: pairs}, {0: pairs}))
    index = exported.graph.find_nodes(op="placeholder")[1]
    (size,) = as_arguments(index.meta["val"].shape, exported.graph.output_node().prev, ())
    assert size.args == (index, 0)


def test_a_sort_takes_the_winners_of_an_empty_bag_as_cuda_marks_them():
    def fn(grad, ids, offsets, sizes, winners):
        arguments = grad, ids, offsets, ids * 0, sizes, winners, 7, False, 2, False, None
        return torch.ops.aten._embedding_bag_backward(*arguments)

    ids, winners = picks(7, 4), picks(7, 3, 5)
    winners[1] = -1
    offsets, sizes = torch.tensor([[0, 2, 2], [2, 0, 2]], device=DEVICE)
    check(fn, rand(3, 5), ids, offsets, sizes, winners, runs="counting_sort", options=SEGMENTS)


def differences(x, src, dst):
    """Its backward scatters by `dst` again, and by `src` for the first time."""
    message = (x[src] - x[dst]).tanh()
    return torch.zeros_like(x).scatter_add(0, dst[:, None].expand_as(message), message)


def sorts_of(code):
    return [name for name in Run([], code).templates if name.endswith("_sort")]


@both_sorts
@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_reads_the_ordering_that_forward_saved(sort, mode, dynamic):
    args = rand(9, 4), picks(9, 200), skewed(9, 200)
    run = check(
        differences, *args, runs=sort, grad=True, options=SEGMENTS, dynamic=dynamic, slack=9
    )
    assert sorts_of(run.code) == [sort] * 2 and run.templates.count("sorted_segments") == 3


def test_a_saved_ordering_takes_no_size_from_a_gradient():
    def fn(x, src, dst):
        return differences(torch.nn.functional.pad(x, (0, 0, 1, 0)), src, dst)

    args = rand(8, 4), picks(9, 50), picks(9, 50)
    run = check(fn, *args, runs="counting_sort", grad=True, options=SEGMENTS, dynamic=True, slack=9)
    assert len(sorts_of(run.code)) == 2


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_serial_fetch_add_may_come_first_among_those_that_share_an_ordering(
    deterministic, is_alone
):
    def fn(x, counts, index):
        found = ops.fetch_add(counts.detach().clone(), index, x.detach()[index])
        message = x[index] * found
        return message if is_alone else torch.zeros_like(x).index_add(0, index, message)

    check(fn, rand(9, 4), rand(9, 4), picks(9, 50), runs="serial_fetch_add", grad=True, slack=20)


def test_a_saved_ordering_serves_a_second_backward():
    x, edges = rand(9, 5).requires_grad_(), (picks(9, 200), skewed(9, 200))
    total = plugged(differences, options=SEGMENTS)(x, *edges).sum()
    (exact,) = torch.autograd.grad(differences(x.double(), *edges).sum(), x)
    for _ in range(2):
        assert_matches(torch.autograd.grad(total, x, retain_graph=True)[0], exact, slack=9)


def test_a_repeatable_backward_does_not_trust_an_unstable_ordering():
    x, edges = rand(9, 6).requires_grad_(), (picks(9, 200), skewed(9, 200))
    total = plugged(differences, options=SEGMENTS)(x, *edges).sum()
    with generated_code() as modules, torch._inductor.config.patch(deterministic=True):
        total.backward()
    assert sorts_of("".join(modules)) == ["radix_sort"] * 2


def test_a_checkpointed_forward_saves_no_ordering():
    def fn(*args):
        return torch.utils.checkpoint.checkpoint(differences, *args, use_reentrant=False)

    args = rand(9, 4), picks(9, 200), skewed(9, 200)
    run = check(fn, *args, runs="counting_sort", grad=True, options=SEGMENTS, slack=9)
    assert len(sorts_of(run.code)) == 3
