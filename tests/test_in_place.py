"""In-place updates round a scatter, on the GPU's path and on the NPU's."""

import pytest
import torch
from support.harness import (
    DEVICE,
    FORCE,
    assert_matches,
    check,
    copies,
    picks,
    pinned,
    plugged,
    rand,
)

from inductor_addplug import ops

TARGETS = {"gpu": (FORCE, "atomic_rows"), "npu": (FORCE | {"addplug.target": "ascend-a2"}, None)}


def flush(table, index, rows):
    total = table.index_add(0, index, rows)
    table.zero_()
    return total


def store_and_return(table, index, rows):
    total = table.scatter_add(0, index[:, None].expand_as(rows), rows)
    table.copy_(total)
    return total


def flush_after_another_update(table, index, rows):
    table[0] = 1
    return flush(table, index, rows)


def flush_into_another_input(table, index, rows):
    rows[:4].copy_(flush(table, index, rows)[:4])
    return rows * 2


def mirror(table, index, rows):
    table.index_add_(0, index, rows)
    return table.add_(table.flip(0)) * 2


def shift(table, index, rows):
    table.index_add_(0, index, rows)
    table[1:] = table[:-1] * 2
    return rows * 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "fn",
    [flush, store_and_return, flush_after_another_update, flush_into_another_input, mirror, shift],
)
def test_an_input_is_overwritten_only_with_its_final_value(fn, target):
    options, template = TARGETS[target]
    args = rand(300, 8), picks(300, 20), rand(20, 8)
    run = check(fn, *args, runs=template, options=options)
    assert template or "addplug.ascend" in run.code
    given = copies(args)
    assert plugged(fn, options=options)(*given).data_ptr() != given[0].data_ptr()


def test_an_update_of_a_part_does_not_show_in_its_cat():
    def fn(x, y, index):
        part = x.index_add(0, index, y) + y.index_add(0, index.flip(0), x)
        whole = torch.cat([part, y])
        return whole, part.index_put((index, index % 5), part[0, 0], True)[index]

    check(fn, picks(9, 32, 5), picks(9, 32, 5), picks(32, 32), runs="atomic_rows")


def test_an_update_of_a_cat_does_not_show_in_its_parts():
    def fn(x, y, index):
        part = x @ x[:5]
        return torch.cat([part, y @ y[:5]]).index_add(0, index, y), part.flip(0) @ y[:5]

    # If stock's timing tells it to pad a product, it returns that product with gaps.
    options = FORCE | {"shape_padding": False}
    args = rand(32, 5), rand(32, 5), picks(64, 32)
    check(fn, *args, runs="atomic_rows", slack=9, options=options)


def test_a_returned_view_keeps_the_gaps_of_its_base():
    def fn(x):
        return ops.linear_recurrence(x.sigmoid(), x, 1, reverse=True).chunk(2)[-1]

    check(fn, rand(7, 4).t(), runs="column_walk", slack=9)


def test_a_chain_of_updates_still_runs_in_place():
    def fn(table, index, rows):
        table.index_add_(0, index, rows)
        seen = table[index] * 2
        table.index_add_(0, index.flip(0), rows)
        return seen

    run = check(fn, rand(997, 8), picks(997, 20), rand(20, 8), runs="atomic_rows")
    assert run.templates == ["atomic_rows"] * 2 and f"empty_strided_{DEVICE}((997" not in run.code


@pytest.mark.parametrize(
    "make",
    [
        lambda x, index: x.cumsum(0),
        lambda x, index: x.cummax(0).values,
        lambda x, index: x.index_add(0, index, x * 2),
        lambda x, index: x @ x[:8],
        lambda x, index: x.softmax(0),
    ],
    ids=["scan", "cummax", "scatter", "product", "reduction"],
)
def test_a_stored_result_may_be_its_own_source(make):
    def fn(x, index):
        table = make(x, index)
        return table.scatter_add(0, index[:, None].expand_as(table), table).sum(1) + x[:, 0]

    check(fn, rand(2000, 8).double(), picks(2000, 2000), runs="atomic_rows", slack=100)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("part", [(slice(3, 12), slice(None)), (slice(9), slice(1, 5))], ids=str)
def test_a_returned_view_of_an_updated_input_at_dynamic_sizes(part, grad):
    def fn(table, index, rows, weight):
        table.index_add_(0, index, rows)
        return table[len(table) // 2 :], table.unbind(1)[1][: len(table) - 2], weight * 2

    table, weight = rand(20, 6)[part], rand(3).requires_grad_(grad)
    index, rows = picks(9, 30), rand(30, table.shape[1])
    want = fn(table.double(), index, rows.double(), weight)
    got = plugged(fn, dynamic=True)(table, index, rows, weight)
    assert got[0].data_ptr() == table[4].data_ptr()
    for view, exact in zip(got[:2], want, strict=False):
        assert_matches(view, exact)


def test_a_returned_view_of_an_input_whose_update_needs_a_gradient():
    def fn(table, index, rows):
        return table.index_add_(1, index, rows).add_(table.flip(1))[: len(table) // 4]

    table, index, rows = rand(8, 16).t(), picks(8, 30), rand(16, 30).requires_grad_()
    want = fn(table.double(), index, rows.double())
    got = plugged(fn, dynamic=True)(table, index, rows)
    assert got.data_ptr() == table.data_ptr()
    assert_matches(got, want, slack=4)
    assert_matches(*(torch.autograd.grad(view.sum(), rows)[0] for view in (got, want)))


def touch(pool, cell, amount):
    flat = pool.view(-1)
    seen = flat.index_add_(0, cell, amount)[cell]
    flat.index_add_(0, cell, amount * -2)
    return seen


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_update_through_a_reshape_copies_nothing(dynamic):
    args = picks(9, 41, 25)[1:], picks(1000, 30), picks(9, 30)
    run = check(touch, *args, runs="atomic_rows", dynamic=dynamic)
    assert len(run.kernels) == 3 and run.code.count("= empty_strided") == 1


THROUGH_A_RESHAPE = {
    "the old values are read later": lambda pool, flat, update: (flat.clone(), update())[0] * 2,
    "the old input is read later": lambda pool, flat, update: (pool.clone(), update())[0] * 2,
    "stock updates the old values": lambda pool, flat, update: (
        old := flat.clone(),
        update(),
        old.index_put((flat[:2] % 40,), flat[0]),
    )[-1],
    "the input is returned": lambda pool, flat, update: (update(), pool)[1],
    "the reshape is returned": lambda pool, flat, update: update(),
    "a copy is returned": lambda pool, flat, update: update().clone(),
    "the input changes again": lambda pool, flat, update: (update() * 2, pool.mul_(3))[0],
}


@pytest.mark.parametrize("name", THROUGH_A_RESHAPE)
def test_what_surrounds_an_update_through_a_reshape(name):
    def fn(pool, cell, amount):
        flat = pool.view(-1)
        return THROUGH_A_RESHAPE[name](pool, flat, lambda: flat.index_add_(0, cell, amount))

    check(fn, picks(9, 8, 5), picks(40, 30), picks(9, 30), runs="atomic_rows")


def test_a_sum_that_cannot_be_in_place_is_copied_into_the_reshape(deterministic):
    check(touch, rand(8, 5), picks(40, 300), rand(300), runs="sorted_segments", slack=4)


@pytest.mark.parametrize(
    ("dtype", "template"), [(torch.float32, "atomic_rows"), (torch.bfloat16, "single_launch")]
)
def test_a_copy_of_the_first_rows_does_not_cost_a_copy_of_the_table(dtype, template):
    def fn(table, index, rows):
        return table.index_add_(0, index, rows)[:2].clone()

    args = rand(30, 8, dtype=dtype), picks(30, 20), rand(20, 8, dtype=dtype)
    assert len(check(fn, *args, runs=template, options={}).kernels) == 2
    given = copies(args)
    assert plugged(fn, options={})(*given).data_ptr() != given[0].data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "parts",
    [
        lambda table: [table[:2]],
        lambda table: [table[3:5].clone()],
        lambda table: [(copy := table.clone())[:3], copy[2:5]],
    ],
    ids=["a view", "later rows", "views of one copy"],
)
def test_returned_parts_of_an_updated_table_share_memory_as_in_eager(parts, dynamic):
    def fn(table, index, rows):
        return parts(table.index_add_(0, index, rows))

    def seen(run, args):
        results = run(*args)
        results[0].add_(100)
        return [args[0], *results]

    args = rand(30, 8), picks(30, 20), rand(20, 8)
    got = seen(plugged(fn, dynamic=dynamic), copies(args))
    torch.testing.assert_close(got, seen(fn, copies(args)))


@pytest.mark.parametrize("part", [lambda t: t.chunk(2, 1)[1], lambda t: t[:, 5:], lambda t: t[::2]])
def test_a_returned_result_has_no_gaps_though_its_base_has(part):
    def fn(table, index, rows):
        base = part(table.index_add(0, index, rows))
        return base.scatter_add(0, index[:3, None].expand(3, base.size(1)), base[:3] * 2)

    check(
        fn, rand(40, 33), picks(20, 9), rand(9, 33), runs="atomic_rows", options=pinned("Atomics")
    )


@pytest.mark.parametrize(
    "update",
    [lambda x: x.add_(x.flip(0)), lambda x: x[1:].copy_(x[:-1] + 1)],
    ids=["flip", "shift"],
)
def test_a_second_update_of_shared_inputs_reads_the_values_before_it(update):
    def fn(x, y, index):
        update(x.index_add_(0, index, y[:50] * 2))
        return y.sum()

    whole = rand(9001)
    check(fn, whole[:-1], whole[1:], picks(9000, 50), runs="atomic_rows", slack=100)


def test_overlapping_inputs_are_not_served_the_cached_graph_of_separate_ones():
    def fn(x, y, index):
        y.mul_(3)
        return x.index_add_(0, index, y[:5] * 2) + y

    whole, index = rand(41), picks(40, 5)
    for y in whole[:40].clone(), whole[1:]:
        torch.compiler.reset()
        check(fn, whole[:40], y, index, runs="atomic_rows")
