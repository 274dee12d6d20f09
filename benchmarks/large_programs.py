"""Large random programs with one add, scatter or scan each, for the search for cliffs."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_DTYPES = "float32", "float32", "bfloat16", "float16", "int32", "int64", "float64"
_SHORT_SIZES = 1, 2, 3, 4, 7, 9, 16, 31, 40, 64, 100, 128, 300, 1000
_BEFORE = "{x}", "{x}", "{x} * 2", "{x} * y", "{x}.float().sigmoid()", "torch.where(y > 0, {x}, 0)"
_AFTER = (
    *("{r}", "{r}", "{r}.relu()", "{r}.to(torch.bfloat16)", "{r}.sum(-1)", "{r}.sum(0)"),
    *("{r}.transpose(0, -1).contiguous()", "{r}.transpose(0, -1).contiguous().half()"),
)
# Stock can take minutes over a row with millions of entries, and all other programs would wait.
_MOST_ON_A_ROW = 2**17


def _relieved(index: Tensor, rows: int) -> Tensor:
    """`index`, with as many entries spread evenly as it takes to relieve its busiest row."""
    kept = _MOST_ON_A_ROW / index.bincount().max()
    return index.where(torch.rand(len(index)) < kept, torch.randint_like(index, rows))


# How `entries` indices are spread over `rows`.
_PATTERNS: dict[str, Callable[[int, int], Tensor]] = {
    "even": lambda rows, entries: torch.randint(rows, (entries,)),
    "sorted": lambda rows, entries: torch.randint(rows, (entries,)).sort().values,
    "hubs": lambda rows, entries: (torch.rand(entries) ** 6 * rows).long().clamp(max=rows - 1),
    "one hub": lambda rows, entries: torch.randint(rows, (entries,)) * (torch.rand(entries) < 0.6),
    "one row": lambda rows, entries: torch.zeros(entries, dtype=torch.int64),
}


@dataclass(frozen=True)
class Sizes:
    shape: tuple[int, ...]  # of `x` and `y`
    rows: int  # of a scatter's `table`


@dataclass(frozen=True)
class Program:
    expression: str  # of `x`, `y`, `table`, `index` and `source`
    dtype: str
    orders: tuple[tuple[int, ...], ...]  # of the axes of `x` and `y` in memory, the slowest first
    pattern: str
    deterministic: bool
    sizes: Sizes
    first_sizes: Sizes | None  # If there are any, it is compiled at these, with dynamic shapes.

    def function(self) -> Callable[..., Any]:
        return eval(f"lambda x, y, table, index, source: {self.expression}", {"torch": torch})

    def arguments(self, sizes: Sizes) -> tuple[Tensor, ...]:
        shape, dtype = sizes.shape, getattr(torch, self.dtype)
        x, y = (torch.empty_permuted(shape, order, dtype=dtype) for order in self.orders)
        is_scatter = "index" in self.expression
        table = torch.empty(sizes.rows if is_scatter else 2, *shape[1:] * is_scatter, dtype=dtype)
        index, source = (_PATTERNS[name](sizes.rows, shape[0]) for name in (self.pattern, "even"))
        index = _relieved(index, sizes.rows)
        return *(tensor.random_(-1, 2) for tensor in (x, y, table)), index, source


def draw(seed: int, most_elements: int) -> Program:
    choose = random.Random(seed)
    rank = choose.choice([1, 2, 2, 3, 3, 4])
    site = choose.choice([_add, _scatter, _scatter, _scan])(choose, rank)
    operand = choose.choice(_BEFORE).format(x="table[source]" if "GATHERED" in site else "x")
    site = site.replace("GATHERED", "OPERAND").replace("OPERAND", f"({operand}).to(x.dtype)")
    expression = choose.choice(_AFTER).format(r=site)
    if choose.random() < 0.2:  # Stock could take a second reader of the operand into the kernel.
        expression = f"{expression}, ({operand}).sum(0)"

    def order() -> tuple[int, ...]:
        return tuple(choose.sample(range(rank), rank) if choose.random() < 0.3 else range(rank))

    return Program(
        f"({expression},)",
        choose.choice(_DTYPES),
        (order(), order()),
        choose.choice([*_PATTERNS]),
        deterministic=choose.random() < 0.2,
        sizes=_sizes(choose, rank, most_elements),
        first_sizes=_sizes(choose, rank, most_elements) if choose.random() < 0.25 else None,
    )


def _add(choose: random.Random, rank: int) -> str:
    return choose.choice(["(OPERAND + y)", f"(OPERAND + y.narrow({choose.randrange(rank)}, 0, 1))"])


def _scatter(choose: random.Random, rank: int) -> str:
    base = choose.choice(["table", "torch.zeros_like(table)"])
    messages = choose.choice(["OPERAND", "OPERAND", "GATHERED"])
    spread = f"index.view(-1{', 1' * (rank - 1)}).expand_as(x)"
    return choose.choice(
        [
            f"{base}.index_add(0, index, {messages})",
            f"{base}.scatter_add(0, {spread}, {messages})",
            f"{base}.scatter_reduce(0, {spread}, {messages}, 'amax')",
            "table.index_add_(0, index, OPERAND)[:2].clone()",
        ]
    )


def _scan(choose: random.Random, rank: int) -> str:
    scans = "cumsum({d})", "cumsum({d})", "flip({d}).cumsum({d}).flip({d})", "cummax({d}).values"
    scan = choose.choice([*scans, "float().logcumsumexp({d})"])
    return f"OPERAND.{scan.format(d=choose.randrange(rank))}"


def _sizes(choose: random.Random, rank: int, most_elements: int) -> Sizes:
    """One long axis takes up what the short ones leave."""
    elements = int(most_elements / 2 ** choose.uniform(0, 8))
    shape: list[int] = []
    for _ in range(rank - 1):
        room = max(elements // math.prod(shape), 1)
        shape.append(choose.choice([size for size in _SHORT_SIZES if size <= room]))
    long = max(elements // math.prod(shape), 2)
    long = choose.choice([long, 2 ** (long.bit_length() - 1)])
    shape.insert(choose.choice([0, choose.randrange(rank)]), long)
    most_rows = max(most_elements // math.prod(shape[1:]), 2)
    least_rows = 2 + 2 * shape[0] // _MOST_ON_A_ROW
    return Sizes(tuple(shape), max(int(most_rows ** choose.random()), least_rows))
