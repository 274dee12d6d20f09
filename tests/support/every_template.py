"""Ragged calls that between them run every GPU template. `test_sanitizer.py` runs this file."""

import sys

import torch

from inductor_addplug import ops
from support.harness import FORCE, check, picks, pinned, rand, skewed


def whole(*shape, dtype=torch.float32):
    """Small integers, so that any order of a sum gives one result."""
    return (picks(5, *shape) - 2).to(dtype)


def propagate(x, src, dst, weight):
    return torch.zeros_like(x).index_add(0, dst, x[src] * weight[:, None]).relu()


def graph(nodes, edges, width, dtype=torch.float32):
    return whole(nodes, width, dtype=dtype), picks(nodes, edges), skewed(nodes, edges), whole(edges)


def attend(x, src, dst, weight):
    return torch.zeros_like(x).index_add(0, dst, x[src] * weight[:, :, None])


def heads(nodes, edges, count, width):
    return whole(nodes, count, width), picks(nodes, edges), picks(nodes, edges), whole(edges, count)


def softmax_sum(x, src, dst, _):
    score = (x[src] * x[dst]).sum(-1, keepdim=True) / 32
    zeros = torch.zeros_like(x[..., :1])
    weight = (score - zeros.index_reduce(0, dst, score.detach(), "amax")[dst]).exp()
    weight = weight / zeros.index_add(0, dst, weight)[dst]
    return torch.zeros_like(x).index_add(0, dst, x[src] * weight)


def add_rows(table, index, rows):
    return table.index_add_(0, index, rows)


def pool(x, index):
    return x.new_zeros(37, x.shape[1]).index_add(0, index, x)


def pool_runs(x, starts):
    return pool(x, starts.cumsum(0))


def both_ends(x, src, dst, weight):
    message = x[src] * weight[:, None]
    return torch.zeros_like(x).index_add(0, dst, message).index_add(0, src, -message)


def merge(kept, index, merged):
    return kept.scatter_add(1, index[..., None].expand_as(merged), merged)


def scans(dim):
    return lambda x: (x.cumsum(dim) + 1, *x.cummax(dim), x.flip(dim).cumsum(dim).flip(dim))


def fetch(value):
    return lambda target, index, values: ops.fetch_add(target, index, value or values)


def case(template, fn, make, deterministic=False, options=FORCE, **kwargs):
    def run():
        torch.compiler.reset()
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        every_config = {**options, "autotune_local_cache": False}
        return check(fn, *make(), runs=template, options=every_config, **kwargs).templates

    return run


CASES = [
    case("flat_tiles", torch.add, lambda: (rand(37, 4099, dtype=torch.bfloat16), rand(37, 1))),
    case("row_tiles", torch.add, lambda: (rand(3, 131, 77), rand(3, 77, 131).mT), dynamic=True),
    case("atomic_rows", propagate, lambda: graph(301, 5003, 3)),
    case("atomic_rows", propagate, lambda: graph(11, 5003, 3)),
    case("counting_sort", propagate, lambda: graph(1001, 40_001, 129)),
    case(
        "sorted_segments",
        propagate,
        lambda: graph(301, 9001, 136),
        dynamic=True,
        grad=True,
        slack=99,
    ),
    case("sorted_segments", propagate, lambda: graph(301, 9001, 67), deterministic=True),
    case("radix_lists", propagate, lambda: graph(70_001, 1_100_001, 3), deterministic=True),
    case("radix_sort", propagate, lambda: graph(301, 3001, 67), deterministic=True, options={}),
    case("partial_sums", propagate, lambda: graph(5, 40_001, 1)),
    case("atomic_rows", propagate, lambda: graph(11, 5003, 67), options=pinned("Atomics")),
    case("counting_sort", pool, lambda: (whole(9001, 67), skewed(5, 9001).sort().values)),
    case("counting_sort", pool_runs, lambda: (whole(9001, 67), picks(999, 9001) == 0)),
    case("atomic_rows", both_ends, lambda: graph(301, 5003, 3)),
    case(
        "single_launch",
        merge,
        lambda: (whole(7, 33, 67), picks(33, 7, 19), whole(7, 19, 67)),
        options={},
    ),
    case("sddmm", attend, lambda: heads(301, 3001, 3, 40), grad=True, slack=99),
    case("sorted_segments", softmax_sum, lambda: heads(37, 9001, 3, 40), slack=9),
    case("sorted_segments", softmax_sum, lambda: heads(37, 3001, 3, 9), grad=True, slack=99),
    case("private_replicas", propagate, lambda: graph(11, 9001, 3), deterministic=True),
    case("single_launch", propagate, lambda: graph(11, 77, 300), options={}),
    case(
        "sorted_segments",
        add_rows,
        lambda: (whole(1999, 67).half(), skewed(1999, 277), whole(277, 67).half()),
    ),
    case(
        "single_launch",
        add_rows,
        lambda: (whole(999, 67).half(), skewed(999, 37), whole(37, 67).half()),
    ),
    case(
        "cellwise",
        add_rows,
        lambda: (whole(37, 3).half(), skewed(37, 701), whole(701, 3).half()),
        dynamic=True,
    ),
    case(
        "atomic_rows",
        lambda table, index, rows: table.index_reduce(0, index, rows, "amax"),
        lambda: (whole(301, 3), skewed(301, 5003), whole(5003, 3)),
    ),
    case("cellwise", propagate, lambda: graph(11, 9001, 3), deterministic=True, dynamic=True),
    case(
        "serial_fetch_add",
        fetch(None),
        lambda: (whole(37, 5), picks(37, 301), whole(301, 5)),
        deterministic=True,
    ),
    case("unsort", fetch(1), lambda: (picks(9, 37), picks(37, 1001), None), deterministic=True),
    case("column_walk", scans(1), lambda: [whole(3, 301, 131)]),
    case("lookback", scans(0), lambda: [whole(5003, 9)], dynamic=True),
    case("lookback", scans(0), lambda: [whole(37, 5003).t()]),
    case(
        "summed_walk",
        lambda x, w: (x.cumsum(1) * w).sum(-1),
        lambda: (whole(3, 37, 67, 12), whole(37, 1, 12)),
    ),
    case(
        "round_trip",
        lambda x, w: [
            ((x * w).cumsum(1) * (x + w).flip(1).cumsum(1).flip(1)).sum(axis) for axis in (1, 2, 3)
        ],
        lambda: (whole(3, 13, 37, 1).sign(), whole(13, 1, 12).sign()),
    ),
    case("row_walk", scans(1), lambda: [whole(37, 2051)]),
    case("lookback", scans(1), lambda: [whole(3, 300_007)]),
]

if __name__ == "__main__":
    torch.manual_seed(0)
    for number in sys.argv[1:]:
        print("ran", *CASES[int(number)](), flush=True)
