"""Scatter strategies, dtypes and fusion. The spellings are in `test_scatter_spellings.py`."""

import re

import pytest
import torch
from support.bounds import checked_accesses
from support.harness import (
    DEVICE,
    DTYPES,
    FORCE,
    check,
    compare,
    compilations,
    picks,
    pinned,
    plugged,
    rand,
    skewed,
    with_card,
)

from inductor_addplug.scatter import tiling

WIDE, NARROW = 128, 3
STRATEGIES = [(WIDE, "sorted_segments"), (NARROW, "atomic_rows")]


def add_rows(base, index, rows):
    return base.index_add(0, index, rows)


def update_rows(base, index, rows):
    return base.index_add_(0, index, rows)


def propagate(x, src, dst, weight):
    message = x[src] * weight[:, None]
    return torch.zeros_like(x).scatter_add(0, dst[:, None].expand_as(message), message)


def graph(nodes, edges, width, dtype=torch.float32):
    return (
        rand(nodes, width, dtype=dtype),
        picks(nodes, edges),
        skewed(nodes, edges),
        rand(edges, dtype=dtype),
    )


@pytest.mark.parametrize(("width", "template"), STRATEGIES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype, width, template):
    args = rand(11, width, dtype=dtype), skewed(11, 150), rand(150, width, dtype=dtype)
    check(add_rows, *args, runs=template)


PATTERNS = {
    "uniform": lambda: picks(13, 4500),
    "sorted": lambda: picks(13, 4500).sort().values,
    "hub": lambda: skewed(13, 4500),
    "one_row": lambda: picks(1, 4500) + 12,
    "two_rows": lambda: torch.arange(4500, device=DEVICE) % 2 * 5,
}


@pytest.mark.parametrize(
    ("strategy", "template"), [("Segments", "sorted_segments"), ("Atomics", "atomic_rows")]
)
def test_one_graph_serves_every_index_pattern(strategy, template):
    width, options = NARROW, pinned(strategy)
    compiled, before = plugged(add_rows, options=options), compilations()
    runs = [
        compare(compiled, add_rows, (rand(13, width), make(), rand(4500, width)))
        for make in PATTERNS.values()
    ]
    assert template in runs[0].templates
    assert compilations() - before == 1


@pytest.mark.parametrize("width", [1, 2, 5, 40, 130, 300])
def test_widths(width):
    strategy, template = (
        ("Segments", "sorted_segments") if width > 99 else ("Atomics", "atomic_rows")
    )
    check(propagate, *graph(23, 200, width), runs=template, options=pinned(strategy))


@pytest.mark.parametrize(("width", "template"), STRATEGIES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_once(dtype, width, template):
    ones = torch.ones(2500, width, dtype=dtype, device=DEVICE) + rand(2500, width, dtype=dtype) / 8
    check(add_rows, rand(3, width, dtype=dtype), picks(3, 2500), ones, runs=template)


@pytest.mark.parametrize(("width", "template"), STRATEGIES)
def test_nan_and_infinity_stay_in_their_cells(width, template):
    rows = rand(300, width)
    rows[5, 0], rows[40, 1], rows[299, 2] = torch.nan, torch.inf, -torch.inf
    check(add_rows, rand(9, width), picks(9, 300).sort().values, rows, runs=template)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("width", "template"), STRATEGIES)
def test_forward_and_backward(width, template, dynamic):
    run = check(propagate, *graph(23, 200, width), runs=template, grad=True, dynamic=dynamic)
    assert run.templates.count(template) == 2


@pytest.mark.parametrize("width", [WIDE, 4])
def test_dynamic_sizes_share_a_compilation(width):
    compiled, before = plugged(propagate, dynamic=True), compilations()
    for nodes, edges in [(23, 200), (5, 2), (60, 31), (9, 700)]:
        compare(compiled, propagate, graph(nodes, edges, width))
    assert compilations() - before == 1


@pytest.mark.parametrize(("width", "template"), STRATEGIES)
def test_sizes_that_depend_on_data(width, template):
    def fn(base, index, rows, keep):
        kept = keep.nonzero()[:, 0]
        return base.index_add(0, index[kept], rows[kept])

    compiled = plugged(fn)
    args = rand(9, width), picks(9, 90), rand(90, width)
    assert template in compare(compiled, fn, (*args, rand(90) > 0)).templates
    for kept in (0, 1):
        compare(compiled, fn, (*args, torch.arange(90, device=DEVICE) < kept))


def test_producers_base_and_consumers_fuse():
    def fn(x, src, dst, weight, bias):
        return ((x * 2).index_add(0, dst, (x[src] * weight[:, None]).tanh()) + bias).relu()

    run = check(fn, *graph(23, 200, WIDE), rand(WIDE), runs="sorted_segments")
    assert "sorted_segments" in run.kernels[-1]
    assert f"(200, {WIDE})" not in run.code  # the messages are never stored


def test_a_table_is_kept_in_the_cache_and_streams_are_not():
    def policies():
        code = check(propagate, *graph(23, 200, WIDE), runs="sorted_segments").code
        kernel = code[code.index("def triton_addplug_sorted_segments") :]
        return set(re.findall(r"tl\.(load|store)\(.*eviction_policy='(\w+)'", kernel))

    assert not policies()
    torch.compiler.reset()
    with with_card(l2_bytes=2300), torch.compiler.config.patch(force_disable_caches=True):
        assert policies() >= {("load", "evict_last"), ("store", "evict_first")}


def test_layers_share_an_ordering_and_its_gathered_edges():
    def fn(x, edges, weight):
        for _ in range(3):
            x = propagate(x, edges[0], edges[1], weight * 0.1).relu()
        return x

    run = check(fn, rand(23, WIDE), picks(23, 2, 200), rand(200), runs="sorted_segments")
    assert run.templates.count("counting_sort") == 1
    assert run.templates.count("sorted_segments") == 3
    assert len(run.kernels) - len(run.templates) == 1  # It zeroes the counters.


def test_different_rows_of_one_index_tensor_do_not_share():
    def fn(x, edges, rows):
        return x.index_add(0, edges[0], rows), x.index_add(0, edges[1], rows)

    run = check(fn, rand(9, WIDE), picks(9, 2, 50), rand(50, WIDE), runs="sorted_segments")
    assert run.templates.count("counting_sort") == 2


def test_a_sum_and_its_count_take_one_pass():
    def fn(x, batch):
        count = x.new_zeros(7).index_add(0, batch, x.new_ones(len(x)))
        return x.new_zeros(7, WIDE).index_add(0, batch, x) / count.clamp(min=1)[:, None]

    run = check(fn, rand(90, WIDE), picks(6, 90), runs="sorted_segments")
    assert run.templates.count("counting_sort") == 1
    assert "atomic_rows" not in run.templates


def test_an_ordering_that_is_only_counted():
    def fn(base, index):
        return base.index_add(0, index, base.new_full((90, WIDE), 0.5))

    run = check(fn, rand(7, WIDE), picks(6, 90), runs="counting_sort")
    assert "sorted_segments" not in run.templates


def test_a_source_that_branches_is_not_hoisted():
    def fn(x, src, dst):
        return x.new_zeros(9, WIDE + 2).index_add(
            0, dst, torch.nn.functional.pad(x[src], (1, 1), value=2)
        )

    check(fn, rand(9, WIDE), picks(9, 80), picks(9, 80), runs="sorted_segments")


@pytest.mark.parametrize("tile", [0, 1])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(1, torch.float32), (3, torch.float32), (5, torch.float32), (10, torch.int16)],
)
def test_each_tile_of_narrow_atomics(monkeypatch, tile, width, dtype):
    def fn(table, src, dst):
        return torch.zeros_like(table).index_add(0, dst, table[src])

    monkeypatch.setattr(tiling, "candidates", lambda tiles, tune: [tiles[tile]])
    args = rand(150, width, dtype=dtype), picks(150, 333), skewed(150, 333).sort().values
    uncached = {**FORCE, "fx_graph_cache": False}  # its key lacks the tile
    run = check(fn, *args, runs="atomic_rows", options=uncached)
    is_short = re.search(
        r"'ENTRIES': (32|64), 'COLUMNS': \d+, 'IN_THREAD': 0, 'num_warps': 1,", run.code
    )
    assert bool(is_short) == (tile == 1)


def test_few_bins_use_replicas():
    run = check(add_rows, rand(5), picks(5, 6000), rand(6000), runs="atomic_rows")
    assert "partial_sums" in run.templates


@pytest.mark.parametrize(("width", "template"), STRATEGIES)
def test_a_source_that_is_its_target(width, template):
    def fn(x, index):
        y = x * 3
        return y.index_add(0, index, y), x.index_put((index,), x, True)

    check(fn, rand(40, width), picks(40, 40), runs=template)


@pytest.mark.parametrize(
    ("dtype", "template"),
    [
        (torch.float32, "atomic_rows"),
        (torch.bfloat16, "sorted_segments"),
        (torch.int8, "sorted_segments"),
        (torch.float16, "single_launch"),
    ],
)
class TestInPlace:
    @pytest.fixture(autouse=True)
    def few_entries_take_one_launch(self, template):
        with with_card(single_launch_entries=256 * (template == "single_launch")):
            yield

    def test_never_visits_the_table(self, dtype, template):
        args = rand(997, 24, dtype=dtype), skewed(997, 70), rand(70, 24, dtype=dtype)
        run = check(update_rows, *args, runs=template)
        assert "23928" not in run.code and "copy_" not in run.code.split("def call")[1]
        assert "empty_strided_" + DEVICE + "((997" not in run.code

    def test_on_a_strided_table(self, dtype, template):
        table = rand(30, 400, dtype=dtype).t()[::2, 3:27]
        check(update_rows, table, skewed(200, 20), rand(20, 24, dtype=dtype), runs=template)

    def test_readers_see_the_old_values(self, dtype, template):
        def fn(table, index):
            before = table * 2
            table.index_add_(0, index, table[index.flip(0)])
            return before, table[:3] * 2

        check(fn, rand(200, 8, dtype=dtype), skewed(200, 20), runs=template)


def test_a_histogram_that_is_updated_in_place_uses_replicas():
    run = check(update_rows, rand(5), picks(5, 6000), rand(6000), runs="atomic_rows")
    assert "partial_sums" in run.templates


def test_in_place_through_a_transposed_view():
    def fn(base, index, rows):
        return base.t().index_add_(0, index, rows)

    check(fn, rand(6, 11), picks(11, 15), rand(15, 6), runs="atomic_rows")


@pytest.mark.parametrize(
    ("rows", "entries", "width", "template"),
    [
        (9, 300, WIDE, "sorted_segments"),
        (300, 90, NARROW, "sorted_segments"),
        (9, 3000, NARROW, "private_replicas"),
        (9, 3000, 1, "private_replicas"),
    ],
)
def test_deterministic(deterministic, rows, entries, width, template):
    args = rand(rows, width), skewed(rows, entries), rand(entries, width)
    run = check(add_rows, *args, runs=template)
    assert not {"atomic_rows", "counting_sort"} & set(run.templates)
    assert all(torch.equal(plugged(add_rows)(*args).cpu(), run.outputs[0].cpu()) for _ in range(3))


def test_a_count_into_one_row(deterministic):
    def fn(x, index):
        count = x.new_zeros(1).index_add(0, index, x.new_ones(len(index)))
        return x.new_zeros(1, 128).index_add(0, index, x), count

    check(fn, rand(31, 128), picks(1, 31), runs="sorted_segments")


def test_empty_index_gives_a_copy():
    def fn(base, index, rows):
        return add_rows(base, index, rows), base.scatter_add(
            0, index[:, None].expand_as(rows), rows
        )

    check(
        fn, rand(5, 7), picks(5, 0), rand(0, 7), runs="flat_tiles", grad=True
    )  # the gradients' sum


def test_one_element_is_finished_before_it_is_read():
    def fn(index, value):
        total = torch.zeros_like(value).index_add(0, index, value, alpha=-3.0)
        return total * 0.25, total + 1

    check(fn, picks(1, 1), rand(1, dtype=torch.float64), runs="atomic_rows")


@pytest.mark.parametrize(("width", "template"), STRATEGIES)
def test_one_row_gathered_back(width, template):
    def fn(x, graph, totals):
        weight = x.exp()
        return weight / totals.index_add(0, graph, weight)[graph]

    check(fn, rand(300, width), picks(1, 300), rand(1, width).abs(), runs=template)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("width", [1, 70])
def test_a_small_scatter_takes_one_launch(width, dtype):
    def fn(base, index, rows):
        spread = index[:, None].expand_as(rows)
        return base.scatter_reduce(0, spread, rows, "mean", include_self=False).abs()

    args = rand(9, width, dtype=dtype), picks(7, 100), rand(100, width, dtype=dtype)
    assert len(check(fn, *args, runs="single_launch", options={}).kernels) == 1


@pytest.mark.parametrize(("most", "template"), [(0, "radix_sort"), (20, "single_launch")])
def test_a_copy_of_a_large_table_is_updated_only_where_it_is_hit(most, template):
    table, rows = rand(500, 24, dtype=torch.bfloat16), rand(20, 24, dtype=torch.bfloat16)
    with with_card(sparse_cells=0, single_launch_entries=most, single_launch_program=1e6, byte=1.0):
        run = check(add_rows, table, skewed(500, 20), rows, runs=template, options={})
    assert "in_place" in run.code and "atomic_rows" not in run.templates


def test_more_programs_than_a_grid_holds():
    def fn(base, index, value):
        return base.index_add(0, index.expand(2**40), value.expand(2**40))

    with pytest.raises(RuntimeError, match=r"2\^31 programs"):
        plugged(fn)(rand(9), picks(9, 1), rand(1))


@pytest.mark.parametrize("options", [FORCE, {}, {**FORCE, "addplug.disable": "add"}], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (9, 4)], ids=str)
def test_padding_that_is_fused_with_what_it_pads(shape, options):
    def fn(base, index, rows):
        summed = base.index_add(0, index, rows)
        kept = summed[:, :-1] if shape[1] > 1 else summed
        return torch.nn.functional.pad(kept, (0, 1), value=5)[:, -shape[1] :] + 1

    args = picks(9, *shape).half(), picks(shape[0], 20), picks(9, 20, shape[1]).half()
    check(fn, *args, runs="atomic_rows" if options else "single_launch", options=options)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_one_element_of_a_pad_is_not_read_from_outside_its_tensor(dtype, dynamic):
    def fn(base, index, rows, x):
        padded = torch.nn.functional.pad(x, (2, 9), value=0)
        picked = base * padded[0] - base * padded[3] * 2 - base * padded[9] * 4
        return base.index_add(0, index, rows), picked, (base * padded[1]).sum(-1)

    def operands(length):
        return picks(9, 6, 4).float(), picks(6, 20), rand(20, 4), (picks(3, length) + 1).to(dtype)

    compiled = plugged(fn, dynamic=dynamic)
    with checked_accesses():
        assert "atomic_rows" in compare(compiled, fn, operands(11)).templates
        compare(compiled, fn, operands(5))  # The last pick now lies in the pad.


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize(("width", "merges"), [(8, False), (136, True)])
def test_a_few_entries_merge_their_runs_if_they_are_wide(width, merges, dtype):
    index = torch.cat([picks(200, 1).expand(30), picks(200, 7)])
    args = picks(9, 200, width).to(dtype), index, picks(9, 37, width).to(dtype)
    with with_card(merged_atomic_elements=4096):
        run = check(add_rows, *args, runs="atomic_rows", options={"addplug._strategy": "Atomics"})
    assert ("tl.associative_scan" in run.code) == merges
