import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, FORCE, check, compare, picks, plugged, rand

import inductor_addplug

# Deterministic mode sends every float sum down the sorted path, so each spelling meets both.
both_paths = pytest.mark.parametrize("template", ["atomic_rows", "sorted_segments"])


def check_path(template, fn, *args, **kwargs):
    torch.use_deterministic_algorithms(template == "sorted_segments", warn_only=True)
    return check(fn, *args, runs=template, **kwargs)


@both_paths
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_index_add_along_any_dim(template, dim):
    shape = [4, 3, 2]
    base = rand(*shape)
    shape[dim] = 9
    index = picks(base.shape[dim], 9, dtype=torch.int32)
    check_path(
        template,
        lambda b, i, s: b.index_add(dim, i, s, alpha=-1.5),
        base,
        index,
        rand(*shape),
        grad=True,
    )


def test_index_add_with_a_changing_integer_alpha():
    def fn(base, index, x, alpha):
        return base.index_add(1, index, x, alpha=alpha)

    compiled = plugged(fn, dynamic=True)
    for slots, count, alpha in [(11, 17, 3), (40, 130, -4), (2, 9, 7)]:
        compare(compiled, fn, (rand(3, slots, 5), picks(slots, count), rand(3, count, 5), alpha))


def test_bfloat16_index_add_with_alpha_differentiates():
    base, rows = (rand(n, 4, 16, dtype=torch.bfloat16) for n in (12, 9))
    check(
        lambda b, i, r: b.index_add(0, i, r, alpha=1.25),
        base,
        picks(12, 9),
        rows,
        runs="sorted_segments",
        grad=True,
    )


@both_paths
def test_zero_dim(template):
    def fn(base, index, x):
        return base.index_add(0, index, x), base.scatter_add(0, index, x)

    check_path(template, fn, rand(), picks(1), rand())


SCATTERS = {
    "expanded": lambda: (
        rand(13, 10),
        0,
        picks(13, 50, 1).expand(50, 10),
        rand(21, 50).t()[:, 1::2],
    ),
    "batched": lambda: (rand(3, 7, 4), 1, picks(7, 3, 11, 1).expand(3, 11, 4), rand(3, 11, 4)),
    "full": lambda: (rand(5, 7), 1, picks(7, 5, 9), rand(5, 9)),
    "smaller_than_both": lambda: (rand(5, 7), 0, picks(5, 6, 1).expand(6, 4), rand(8, 9)),
    "permuted_base": lambda: (
        rand(4, 7, 3).permute(2, 1, 0),
        1,
        picks(7, 1, 9, 1).expand(3, 9, 4),
        rand(3, 9, 4),
    ),
}


@both_paths
@pytest.mark.parametrize("form", SCATTERS)
def test_scatter_add(template, form):
    base, dim, index, source = SCATTERS[form]()
    check_path(template, lambda b, i, s: b.scatter_add(dim, i, s), base, index, source)


@pytest.mark.filterwarnings("ignore:The reduce argument")
def test_scatter_with_reduce_add():
    def fn(base, index, x):
        return base.scatter(0, index, x, reduce="add"), base.scatter(0, index, 2.5, reduce="add")

    run = check(fn, rand(5, 3), picks(5, 4, 3), rand(4, 3), runs="atomic_rows")
    assert run.templates.count("atomic_rows") == 2


PUTS = {
    "negative": lambda: ((picks(5, 9) - 5,), rand(9, 3, 4)),
    "two_dim_index": lambda: ((picks(5, 2, 4),), rand(2, 4, 3, 4)),
    "leading_none": lambda: ((None, picks(3, 9), picks(4, 9)), rand(5, 9)),
    "apart": lambda: ((picks(5, 9), None, picks(4, 9) - 3), rand(9, 3)),
    "broadcast_indices": lambda: ((picks(5, 3, 1), picks(3, 4)), rand(3, 4, 4)),
    "broadcast_values": lambda: ((picks(5, 9),), rand(3, 1)),
    "scalar_value": lambda: ((picks(5, 9), picks(3), picks(4, 9)), rand()),
}


@both_paths
@pytest.mark.parametrize("form", PUTS)
def test_index_put(template, form):
    def fn(base, indices, values):
        return torch.ops.aten.index_put(base, list(indices), values, True)

    check_path(template, fn, rand(5, 3, 4), *PUTS[form]())


def test_booleans_accumulate_as_or():
    args = rand(37) > 1, picks(30, 600), rand(600) > 0
    check(
        lambda seen, i, flag: seen.index_put((i,), flag, True).to(torch.uint8) * 3,
        *args,
        runs="atomic_rows",
    )


@pytest.mark.parametrize(("width", "template"), [(3, "atomic_rows"), (128, "sorted_segments")])
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_scatter_reduce(reduce, include_self, width, template):
    def fn(index, *pairs):
        return [
            base.scatter_reduce(
                0, index[:, None].expand_as(x), x, reduce, include_self=include_self
            )
            for base, x in pairs
        ]

    dtypes = torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int8
    pairs = [(rand(9, width, dtype=dtype), rand(70, width, dtype=dtype)) for dtype in dtypes]
    for _, x in pairs[:3]:
        x[3, 0], x[4, 1], x[5, 2] = torch.nan, torch.inf, -torch.inf
    run = check(fn, picks(7, 70), *pairs, runs=template)
    assert run.templates.count(template) == len(dtypes)


def test_an_extreme_that_equals_the_identity_still_counts():
    def fn(base, index, x):
        return base.scatter_reduce(0, index, x, "amax", include_self=False)

    for lowest in (-torch.inf, torch.iinfo(torch.int32).min):
        x = torch.full(
            (4,), lowest, device=DEVICE, dtype=torch.int32 if lowest > -torch.inf else None
        )
        check(fn, torch.ones(3, dtype=x.dtype, device=DEVICE), picks(2, 4), x, runs="atomic_rows")


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["mean", "amax", "amin"])
def test_index_reduce(reduce, include_self):
    def fn(base, index, x):
        return base.index_reduce(1, index, x, reduce, include_self=include_self)

    check(fn, rand(4, 9), picks(7, 30), rand(4, 30), runs="atomic_rows", grad=True)


@both_paths
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.gather(0, i[:, None].expand(-1, 6)),
        lambda x, i: x[i, i.flip(0)],
        lambda x, i: F.embedding(i.view(4, 5), x, padding_idx=2),
        lambda x, i: F.embedding(i, x, scale_grad_by_freq=True),
    ],
    ids=["index_select", "gather", "indexing", "embedding_padding", "embedding_frequency"],
)
def test_backward_of_a_gather(template, fn):
    check_path(template, fn, rand(7, 6), picks(6, 20), grad=True)


@both_paths
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "padding_idx": 2},
        {"mode": "sum", "weighted": True},
        {"mode": "mean", "padding_idx": 1, "include_last_offset": True},
        {"mode": "max"},
    ],
    ids=str,
)
def test_embedding_bag_backward(template, options):
    options = dict(options)
    weighted = options.pop("weighted", False)

    def fn(table, ids, offsets, weights):
        weights = weights if weighted else None
        return F.embedding_bag(ids, table, offsets, per_sample_weights=weights, **options)

    offsets = torch.tensor(
        [0, 4, 4, 11, 20 if options.get("include_last_offset") else 15], device=DEVICE
    )
    args = rand(7, 6), picks(7, 20), offsets, rand(20)
    if options["mode"] == "max":
        check_path(template, fn, *args, grad=True)
    else:  # Eager takes these sums in stages, so they are always ordered.
        torch.use_deterministic_algorithms(template == "sorted_segments", warn_only=True)
        assert (
            "atomic_rows"
            not in check(
                fn,
                *args,
                runs="counting_sort" if template == "atomic_rows" else "radix_sort",
                grad=True,
            ).templates
        )


def test_embedding_bag_scales_by_frequency():
    table, ids = rand(7, 6).requires_grad_(), picks(7, 4, 5)
    bag = plugged(lambda: F.embedding_bag(ids, table, mode="sum", scale_grad_by_freq=True))()
    plain = F.embedding(ids, table, scale_grad_by_freq=True).sum(1)
    seed = rand(4, 6)
    torch.testing.assert_close(*(torch.autograd.grad(y, table, seed) for y in (bag, plain)))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, i: x.scatter_reduce(0, i, x, "prod"), "prod"),
        (lambda x, i: x.index_put((i > 2,), x[0], True), "mask"),
    ],
)
def test_what_is_declined_says_why_and_stays_right(fn, reason):
    args = rand(9), picks(9, 9)
    check(fn, *args, runs=None, options={"addplug.force": True, "addplug.disable": "add"})
    sites = inductor_addplug.explain(fn, options=FORCE)(*args).sites
    assert any(site.template is None and reason in site.reason for site in sites)
