"""Every kernel that the back end generates, compiled for each chip and run against NumPy."""

import math
import re

import numpy as np
import pytest
import toolchain
import torch
from support.harness import FORCE, plugged
from torch.utils._pytree import tree_leaves

from inductor_addplug.npu import runtime
from inductor_addplug.selfcheck.cases import CASES, Maker
from inductor_addplug.selfcheck.running import compare

ROWS, WIDTH = 1237, 301  # ragged, and enough to fill the largest tiles on every core


def added_at(base, index, rows):
    np.add.at(base := base.copy(), index, rows)
    return base


def activations(x, index, bias):
    h = x[index] + bias
    gelu = h * (1 + np.vectorize(math.erf)(h / 2**0.5)) / 2
    elu = np.where(h > 0, h, np.expm1(h))
    return gelu, np.tanh(h), h / (1 + np.exp(-h)), np.logaddexp(0, h), elu, np.maximum(h, 0)


def propagate(x, source, target, weight):
    h = added_at(np.zeros_like(x), target, x[source] * weight) + 0.5
    return np.where(h > 0, h, h / 100)


def fetch_add(target, index, values, rounded):
    found = np.empty_like(values)
    for entry, row in enumerate(index):
        found[entry] = target[row]
        target[row] = rounded(target[row] + values[entry])
    return found


def cumsum(x, axis):
    return np.cumsum(x, axis, dtype=np.int64 if x.dtype == bool else x.dtype)


def cummax(x):
    highest = np.maximum.accumulate(x, 1)
    return highest, np.maximum.accumulate((x == highest) * np.arange(x.shape[1]), 1)


def recurrence(gate, x):
    h = x.copy()
    for step in reversed(range(len(x) - 1)):
        h[step] += gate[step] * h[step + 1]
    return h


def highest_and_total(x, y, starts):
    x, y = (np.split(array, np.flatnonzero(starts)) for array in (x, y))
    return np.concatenate([*map(np.maximum.accumulate, x)]), np.concatenate(
        [cumsum(p, 0) for p in y]
    )


NUMPY = {
    "add": np.add,
    "add, transposed": np.add,
    "add, fused": activations,
    "row_expand_add, value": np.add,
    "row_expand_add, block": lambda x, block: x + block[:, np.arange(WIDTH) % block.shape[1]],
    "index_put": added_at,
    "index_add_": lambda x, index, rows: added_at(x, index, 2 * rows),
    "index_add, fused": propagate,
    "index_add, deterministic": propagate,
    "embedding backward": lambda g, ids: added_at(g * 0, ids[ids != 1], g[ids != 1]),
    "fetch_add": fetch_add,
    "cumsum, rows": lambda x: cumsum(x, 1),
    "cumsum, rows backwards": lambda x: cumsum(x[:, ::-1], 1)[:, ::-1],
    "cumsum, columns": lambda x: cumsum(x, 0),
    "cumsum, flat": lambda x: cumsum(x.ravel(), 0),
    "cumsum, fused": lambda x, index: abs(cumsum(np.tanh(x[index])[::-1], 0)[::-1]),
    "cumprod": lambda x: np.cumprod(1 + x / 64, 0),
    "cummax": cummax,
    "logcumsumexp": lambda x: np.logaddexp.accumulate(x, 1),
    "linear_recurrence": recurrence,
    "scan by a function": highest_and_total,
}


def known_slow_paths(launch, tensors, target):
    """The list in docs/npu.md. No kernel may take a lock, or read addresses one by one."""
    long = (name for name, t in zip(launch.tensors, tensors, strict=True) if t.dtype == torch.int64)
    has_long_tiles = any(re.search(rf"\({name} \+ .*_ok", launch.source) for name in long)
    return {"scalar loop"} if has_long_tiles and target != "ascend-a5" else set()


@pytest.fixture
def through_toolchain(monkeypatch):
    def run(fn, inputs, target, **kwargs):
        launches = []

        def start(launch, tensors):
            signature = toolchain.signature_of(launch, tensors)
            compiled = toolchain.compile_kernel(launch.name, launch.source, signature, target)
            assert not compiled.faults, launch.source
            assert compiled.slow_paths <= known_slow_paths(launch, tensors, target), launch.source
            launches.append((launch, signature, compiled))
            toolchain.run_on_cpu(launch, tensors, compiled)

        monkeypatch.setattr(runtime, "start", start)
        torch.compiler.reset()
        results = plugged(fn, options={**FORCE, "addplug.target": target}, **kwargs)(*inputs)
        assert launches
        return tree_leaves(results), launches

    return run


def arrays(tensors):
    return [(t.double() if t.is_floating_point() else t.clone()).numpy() for t in tensors]


def assert_same(results, references):
    compare(results, [torch.from_numpy(array.copy()) for array in tree_leaves(references)])


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, d) for name, case in CASES.items() for d in case.dtypes], ids=str
)
def test_a_case_of_the_self_check(through_toolchain, name, dtype):
    case = CASES[name]
    torch.use_deterministic_algorithms(case.deterministic)
    inputs = case.inputs(Maker(dtype, ROWS, WIDTH))
    rounding = [lambda x: arrays([torch.from_numpy(x).to(dtype)])[0]] * (name == "fetch_add")
    want = NUMPY[name](*arrays(inputs), *rounding)
    for target in toolchain.MODELS:
        assert_same(through_toolchain(case.run, [t.clone() for t in inputs], target)[0], want)


def long_chain(x, y):
    for _ in range(5):
        x = torch.tanh(torch.where(x > y, x + y, torch.erf(x)))
    return x


def long_chain_in_numpy(x, y):
    for _ in range(5):
        x = np.tanh(np.where(x > y, x + y, np.vectorize(math.erf)(x)))
    return x


def other_formulas(lib, x, y):
    h = abs(x + y) + 1
    return lib.sin(h) * lib.cos(h), lib.log(h) / lib.sqrt(h), lib.minimum(-h, y) ** 2 / h


BYTES, FLOATS = Maker(torch.int8, ROWS, WIDTH), Maker(torch.float32, ROWS, WIDTH)
HALVES = Maker(torch.bfloat16, ROWS, WIDTH)
# Shapes, layouts and neighbours that change a kernel's tile or its loops.
FORMS = {
    "narrow rows": (torch.add, np.add, lambda: (FLOATS.values(99991, 3), FLOATS.values(99991, 1))),
    "narrow bytes": (torch.add, np.add, lambda: (BYTES.values(99991, 3), BYTES.values(99991, 1))),
    "every other column": (
        torch.add,
        np.add,
        lambda: (HALVES.values(), HALVES.values(ROWS, 602)[:, ::2]),
    ),
    "every other byte": (
        torch.add,
        np.add,
        lambda: (BYTES.values(), BYTES.values(ROWS, 602)[:, ::2]),
    ),
    "a column of a matrix": (torch.add, np.add, lambda: (FLOATS.values(), FLOATS.values()[:, 5:6])),
    "transposed bytes": (
        torch.add,
        np.add,
        lambda: (BYTES.values(), BYTES.values(WIDTH, ROWS).t()),
    ),
    "four axes": (
        torch.add,
        np.add,
        lambda: (HALVES.values(7, 11, 53, 67), HALVES.values(7, 1, 53, 1)),
    ),
    "one element": (torch.add, np.add, lambda: (HALVES.values(1), HALVES.values(1))),
    "a long chain": (long_chain, long_chain_in_numpy, lambda: (FLOATS.values(), FLOATS.column())),
    "other formulas": (
        lambda x, y: other_formulas(torch, x, y),
        lambda x, y: other_formulas(np, x, y),
        lambda: (FLOATS.values(), FLOATS.values()),
    ),
    "single elements": (
        lambda x, i, v: x.scatter_add(0, i, v.exp()),
        lambda x, i, v: added_at(x, i, np.exp(v)),
        lambda: (HALVES.values(ROWS), HALVES.index(), HALVES.values(ROWS)),
    ),
    "scatter along the middle": (
        lambda x, i, v: x.index_add(1, i, v),
        lambda x, i, v: added_at(x, (slice(None), i), v),
        lambda: (FLOATS.values(5, ROWS, 37), FLOATS.index().int(), FLOATS.values(5, ROWS, 37)),
    ),
    "scatter along the last": (
        lambda x, i, v: x.index_add(1, i, v),
        lambda x, i, v: added_at(x, (slice(None), i), v),
        lambda: (FLOATS.values(WIDTH, ROWS), FLOATS.index(), FLOATS.values(WIDTH, ROWS)),
    ),
    "tall scan": (lambda x: x.cumsum(0), lambda x: x.cumsum(0), lambda: [HALVES.values(99991, 3)]),
    "few long rows": (
        lambda x: (x.sigmoid() * 2).flip(1).cumsum(1).flip(1).sqrt(),
        lambda x: np.sqrt((2 / (1 + np.exp(-x)))[:, ::-1].cumsum(1)[:, ::-1]),
        lambda: [FLOATS.values(3, 99991)],
    ),
    "scan of a transpose": (
        lambda x: x.t().cumsum(1),
        lambda x: x.T.cumsum(1),
        lambda: [FLOATS.values()],
    ),
    "scan of every other step": (
        lambda x: x[:, ::2].cumsum(1),
        lambda x: x[:, ::2].cumsum(1),
        lambda: [FLOATS.values(ROWS, 200)],
    ),
    "backward cummax of one lane": (
        lambda x: [result.flip(1) for result in x.flip(1).cummax(1)],
        lambda x: [result[:, ::-1] for result in cummax(x[:, ::-1])],
        lambda: [FLOATS.values(1, 9973)],
    ),
    "cummax down columns": (
        lambda x: tuple(x.cummax(0)),
        lambda x: [result.T for result in cummax(x.T)],
        lambda: [HALVES.values()],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_another_form(through_toolchain, name):
    fn, reference, make = FORMS[name]
    inputs = make()
    for target in toolchain.MODELS:
        assert_same(through_toolchain(fn, inputs, target)[0], reference(*arrays(inputs)))


@pytest.mark.parametrize(
    "name",
    [
        "row_expand_add, value",
        "index_add, deterministic",
        "index_add, fused",
        "cumsum, rows",
        "cumsum, fused",
    ],
)
def test_offsets_past_32_bits(through_toolchain, monkeypatch, name):
    monkeypatch.setattr("inductor_addplug.npu.plan._INT32_REACH", 0)
    runtime._plan.cache_clear()
    case = CASES[name]
    torch.use_deterministic_algorithms(case.deterministic)
    inputs = case.inputs(FLOATS)
    for target in toolchain.MODELS:
        results, launches = through_toolchain(case.run, inputs, target)
        assert all("INDEX: tl.constexpr = tl.int64" in launch.source for launch, *_ in launches)
        assert_same(results, NUMPY[name](*arrays(inputs)))
    runtime._plan.cache_clear()


CONDITIONS = {
    "one for a tile": lambda flag, number, steps: [flag, number == 1, number < 1, number != 2],
    "positions": lambda flag, number, steps: [steps < 70, steps >= 70, steps == 70, steps != 70],
    "both": lambda flag, number, steps: [flag & (steps <= 70), steps * 2 > 70, steps < number * 40],
}


@pytest.mark.parametrize("name", CONDITIONS)
@pytest.mark.parametrize("row_by_row", [False, True])
def test_a_select_keeps_its_condition(through_toolchain, name, row_by_row):
    """For A5, Triton-Ascend turns a select into slices where it thinks it understands the mask."""

    def fn(x, index, flag, number):
        h, steps = (x[index] if row_by_row else x) + x, torch.arange(WIDTH, dtype=torch.int32)
        return [torch.where(test, h, x) for test in CONDITIONS[name](flag, number, steps)]

    number = torch.randint(3, (ROWS, 1), dtype=torch.int32)
    inputs = FLOATS.values(), FLOATS.index(), torch.rand(ROWS, 1) < 0.5, number
    results, launches = through_toolchain(fn, inputs, "ascend-a5")
    assert launches[0][0].source.count("tl.store(out") == len(results)
    for condition, (got, want) in enumerate(zip(results, fn(*inputs), strict=True)):
        assert torch.equal(got, want), condition


@pytest.mark.parametrize("target", toolchain.MODELS)
def test_a_bad_index_is_skipped_and_raises(through_toolchain, target):
    room, index = torch.full((5, 40), -0.0), torch.tensor([3, 0, -1])
    with pytest.raises(IndexError, match=r"index_add: index out of bounds .* size 3"):
        through_toolchain(torch.Tensor.index_add_, (room[1:4], 0, index, torch.ones(3, 40)), target)
    assert room[1].eq(1).all() and room[[0, 2, 3, 4]].signbit().all()


@pytest.mark.parametrize("target", toolchain.MODELS)
def test_an_oversized_tile_fails(through_toolchain, target):
    ((launch, signature, _),) = through_toolchain(torch.add, [FLOATS.values()] * 2, target)[1]
    source = re.sub(r"(COLUMNS: tl.constexpr =) \d+", r"\1 65536", launch.source)
    faults = toolchain.compile_kernel(launch.name, source, signature, target).faults
    # A5's compiler does not name the cause, but only the tile differs from a kernel that passed.
    assert faults and (target == "ascend-a5" or "overflow" in faults[0])


@pytest.mark.parametrize(
    ("edit", "path"),
    [
        (("in0 + column,", "in0 + column // 7,"), "discrete access"),
        (("tl.store(", "tl.atomic_add("), "lock"),
        (("", ""), "scalar loop"),
    ],
)
def test_slow_paths_are_seen(through_toolchain, edit, path):
    inputs = Maker(torch.int64, ROWS, WIDTH).values(2, ROWS)
    ((launch, signature, _),) = through_toolchain(torch.add, inputs, "ascend-a2")[1]
    source = launch.source.replace(*edit)
    assert path in toolchain.compile_kernel(launch.name, source, signature, "ascend-a2").slow_paths
