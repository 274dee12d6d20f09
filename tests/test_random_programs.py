"""Random programs of views, pointwise operators, scatters and scans, against eager.

`RANDOM_PROGRAMS=500` runs more of them.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from harness import FORCE, assert_matches, copies, observe, picks, plugged

SIZES = [1, 2, 3, 5, 8, 16, 31, 33, 70, 130]

# Each step makes a tensor from `x` and `y` of one shape. `d` is an axis, and `i` holds as many
# indices along it as it is long; `spread` is `i` expanded to the shape.
STEPS = [
    "x + y",
    "x * y.clamp(-1, 1)",
    "x + y.narrow(d, 0, 1)",
    "torch.where(x > y, x, -y)",
    "x + y.sum(d, keepdim=True)",
    "x.flip(d)",
    "x.transpose(0, d).contiguous().transpose(0, d)",
    "x.flatten().flip(0).view(x.shape)",
    "x.index_select(d, i)",
    "x.gather(d, spread) + y",
    "x.index_add(d, i, y)",
    "torch.zeros_like(x).index_add(d, i, x.index_select(d, i.flip(0)) * y.narrow(d, 0, 1))",
    "x.scatter_add(d, spread, y)",
    "x.scatter_add(d, spread.contiguous(), y)",
    "x.scatter_add(d, spread, torch.ones_like(x))",
    "x.scatter_reduce(d, spread, y, 'amin', include_self=False)",
    "x.scatter_reduce(d, spread, y, 'mean')",
    "(x * 2).index_add_(d, i[:1], y.narrow(d, 0, 1))",
    "x.clone().index_add_(d, i, y).index_add_(d, i.flip(0), x)",
    "x.cumsum(d)",
    "x.flip(d).cumsum(d).flip(d) + y",
    "x.flatten().cumsum(0).view(x.shape)",
    "x.cummax(d).values",
    "y.gather(d, x.detach().long().cummin(d).indices)",
    "torch.cat([torch.zeros_like(x.narrow(d, 0, 1)), x.cumsum(d)], d).narrow(d, 0, x.size(d))",
    "F.pad(x, (1, 0))[..., :-1].cumsum(-1)",
]
UPDATES = [
    "x.add_(y * 2)",
    "x.index_add_(d, i[:1], y.narrow(d, 0, 1) * 2)",
    "x.index_add_(d, i, y * 2)",
]


def program(rng, rank, mutates):
    lines, names = ["def fn(a, b, indices):"], ["a", "b"]
    for number in range(rng.randint(2, 5)):
        d, x, y = rng.randrange(rank), rng.choice(names[-2:]), rng.choice(names)
        step = rng.choice(STEPS)
        if mutates and rng.random() < 0.3:
            step, x = rng.choice(UPDATES), rng.choice(["a", x])
        along = [-1 if axis == d else 1 for axis in range(rank)]
        lines.append(f"    x, y, d, i = {x}, {y}, {d}, indices[{d}]")
        lines.append(f"    spread = i.view({along}).expand(x.shape)")
        lines.append(f"    t{number} = {step}")
        names.append(f"t{number}")
    lines.append(f"    return {names[-1]} * 1, {rng.choice(names[2:])} * 1")
    return "\n".join(lines)


def operand(rng, shape, dtype):
    """Small integers, so that float64 is exact and ties are common; permuted or sliced."""
    order = rng.sample(range(len(shape)), len(shape))
    margin = rng.choice([0, 0, 3])
    room = (picks(7, *(shape[axis] + margin for axis in order)) - 3).to(dtype)
    view = room.permute(*(order.index(axis) for axis in range(len(shape))))
    return view[tuple(slice(margin // 2, margin // 2 + size) for size in shape)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", "24"))))
def test_a_random_program(seed):
    rng = random.Random(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2]))]
    shape += [rng.choice(SIZES[:4])] * (rng.random() < 0.3)
    rng.shuffle(shape)
    dtype, grad = rng.choice([(torch.int64, False), (torch.float64, False), (torch.float64, True)])
    source, scope = program(rng, len(shape), mutates=not grad), {"torch": torch, "F": F}
    print(shape, dtype, source, sep="\n")
    exec(source, scope)
    args = operand(rng, shape, dtype), operand(rng, shape, dtype), [picks(n, n) for n in shape]

    torch.use_deterministic_algorithms(rng.random() < 0.3, warn_only=True)
    compiled = plugged(
        scope["fn"], dynamic=rng.random() < 0.3, options=rng.choice([FORCE, FORCE, {}])
    )
    got = observe(compiled, copies(args), grad)
    want = observe(scope["fn"], copies(args, lambda storage: storage.to("cpu", copy=True)), grad)
    for ours, eager in zip([*got[0], *got[1]], [*want[0], *want[1]], strict=True):
        assert_matches(ours, eager, slack=1000)
