"""Full-size functions for `test_gpu_code.py`. Run as a script, it compiles them and prints JSON."""

import json
import sys

import torch

BF16, INDEX = torch.bfloat16, torch.int64


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def add(a, b):
    return a + b


def propagate(x, src, dst, weight):
    message = x[src] * weight[:, None]
    return torch.zeros_like(x).scatter_add(0, dst[:, None].expand_as(message), message).relu()


def graph(width, dtype):
    edges = meta(1_500_000, dtype=INDEX), meta(1_500_000, dtype=INDEX), meta(1_500_000, dtype=dtype)
    return meta(120_000, width, dtype=dtype), *edges


def attention(values, sent, src, dst):
    score, zeros = sent[src] - sent[dst], torch.zeros_like(sent)
    top = zeros.scatter_reduce(0, dst[:, None].expand_as(score), score, "amax", include_self=False)
    weight = (score - top[dst]).exp()
    weight = weight / zeros.index_add(0, dst, weight)[dst]
    return torch.zeros_like(values).index_add(0, dst, values[src] * weight[..., None])


def recurrence(gate, x):
    return torch.ops.addplug.scan(x, 1, "sum", gate, None, True, False)


def heavy_scan(a, b, c, d, e, f):
    scanned = (a * b + c).cumsum(1)
    return (scanned + d) * e, scanned - f


def sums_by_head(first, second, x):
    """As in the backward of graph attention. Triton 3.6 miscompiles stock's kernel for it."""
    return [(weight[:, :, None] * x.view(-1, 4, 32)).sum(0) for weight in (first, second)]


HEADS = [meta(170_000, 4), meta(170_000, 4), meta(170_000, 128)]
# The function, its arguments, and whether sizes are dynamic.
CASES = {
    "odd_add": (add, [meta(4093, 4099, dtype=BF16) for _ in range(2)], False),
    "odd_rows": (add, [meta(511, 30_011, dtype=BF16), meta(511, 1, dtype=BF16)], False),
    "dynamic_rows": (add, [meta(3000, 2048, dtype=BF16), meta(3000, 1, dtype=BF16)], True),
    "transposed_add": (add, [meta(2048, 4096), meta(4096, 2048).t()], False),
    "concatenated_add": (
        lambda a, b: torch.cat([a + 1, b + 2], 1) + 3,
        [meta(4096, 512), meta(4096, 256)],
        False,
    ),
    "graph": (propagate, graph(256, torch.float32), False),
    "dynamic_graph": (propagate, graph(128, BF16), True),
    "narrow_graph": (propagate, graph(4, torch.float32), False),
    "attention": (
        attention,
        [meta(120_000, 4, 32), meta(120_000, 4), *graph(1, INDEX)[1:3]],
        False,
    ),
    "small_scatter": (
        lambda b, i, r: b.index_add(0, i, r),
        [meta(16, 1024, dtype=BF16), meta(64, dtype=INDEX), meta(64, 1024, dtype=BF16)],
        False,
    ),
    "one_entry": (
        lambda b, i, r: b.index_add(1, i, r[:, i]),
        [meta(8193, 1, dtype=torch.float64), meta(1, dtype=INDEX), meta(8193, 1).double()],
        False,
    ),
    "few_entries_of_bytes": (
        lambda b, i, r: b.index_add(0, i, r.float()),
        [meta(33, 1056), meta(4, dtype=INDEX), meta(4, 1056, dtype=torch.bool)],
        False,
    ),
    "columns": (lambda x: (x * 2).cumsum(0).relu(), [meta(4096, 6144)], False),
    "dynamic_columns": (
        lambda x: (x * 2).cumsum(1).relu(),
        [meta(6, 2000, 1536, dtype=BF16)],
        True,
    ),
    "many_loads": (
        lambda x, y, z, w: (x * y + z).cumsum(0) * w,
        [meta(4096, 6144) for _ in range(4)],
        False,
    ),
    "heavy_columns": (heavy_scan, [meta(64, 512, 2048) for _ in range(6)], False),
    "heavy_flat": (heavy_scan, [meta(2, 2**24) for _ in range(6)], False),
    "reversed_rows": (lambda x: x.flip(1).cumsum(1).flip(1), [meta(2048, 6144)], False),
    "flat": (lambda x: x.cumsum(0), [meta(2**25)], False),
    "recurrence": (recurrence, [meta(8, 2048, 1024), meta(8, 2048, 1024)], False),
}

if __name__ == "__main__":
    import inductor_addplug.library  # noqa: F401
    from support import offline

    offline.pretend(offline.H100)
    if repeatable := sys.argv[1:]:
        torch.use_deterministic_algorithms(True)
        found = {name: offline.describe(*CASES[name]) for name in repeatable}
    else:
        found = {name: offline.describe(*case) for name, case in CASES.items()}
        found["late"] = offline.compiled_late(*CASES["graph"])
        found["heads"] = offline.describe(sums_by_head, HEADS, kind="red")
    json.dump(found, sys.stdout)
