"""For `test_limits.py`: compiles for smaller cards and at larger sizes, and prints JSON.

Arguments name the cases of `gpu_code_cases.py` that are compiled for each card.
"""

import json
import math
import re
import sys

import torch

from support.gpu_code_cases import BF16, CASES, INDEX, meta, propagate


def graph(nodes, width):
    edges = 12 * nodes
    return meta(nodes, width), meta(edges, dtype=INDEX), meta(edges, dtype=INDEX), meta(edges)


def histogram(index, weights):
    return weights.new_zeros(100).index_add(0, index, weights)


def samples(count):
    return meta(count, dtype=INDEX), meta(count)


# The function, its arguments at a given scale, and whether algorithms are deterministic.
GROWING = {
    "add": (torch.add, lambda k: (meta(2047 * k, 5003, dtype=BF16), meta(2047 * k, 1)), False),
    "wide_graph": (propagate, lambda k: graph(170_000 * k, 128), False),
    "narrow_graph": (propagate, lambda k: graph(170_000 * k, 4), False),
    "repeatable_graph": (propagate, lambda k: graph(170_000 * k, 128), True),
    "histogram": (histogram, lambda k: samples(4_000_000 * k), False),
    "repeatable_histogram": (histogram, lambda k: samples(4_000_000 * k), True),
    "columns": (lambda x: x.cumsum(0), lambda k: [meta(8192, 4096 * k)], False),
    "long_columns": (lambda x: x.cumsum(0), lambda k: [meta(500_000 * k, 16)], False),
    "flat": (lambda x: x.cumsum(0), lambda k: [meta(2**25 * k)], False),
}


def cost(fn, args):
    code = offline.generate(fn, args)
    buffers = re.findall(r"empty_strided_cuda\(\((.*?)\), \(.*?\), torch\.(\w+)\)", code)
    return {
        "operands": sum(tensor.nbytes for tensor in (*args, fn(*args))),
        "allocated": sum(
            math.prod(map(int, re.findall(r"\d+", shape))) * getattr(torch, dtype).itemsize
            for shape, dtype in buffers
        ),
        "launches": len(re.findall(r"\.run\(", code)),
        "programs": max(map(int, re.findall(r"'python': \['(\d+)'", code))),
    }


if __name__ == "__main__":
    import inductor_addplug.library  # noqa: F401
    from support import offline

    found = {}
    for card in (offline.A100, offline.L4):
        offline.pretend(card)
        found[card.name] = {name: offline.describe(*CASES[name]) for name in sys.argv[1:]}
    offline.pretend(offline.H100)
    for name, (fn, make, deterministic) in GROWING.items():
        torch.use_deterministic_algorithms(deterministic)
        found[name] = [cost(fn, make(scale)) for scale in (1, 10)]
    json.dump(found, sys.stdout)
