"""The kernels that one launch may run, by the sizes of a call."""

from collections.abc import Sequence
from typing import NamedTuple

import sympy
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Mod

from .gates import OPEN, SHUT, Gate, in_order, is_open_now
from .launch import Launch
from .sizes import Expr, size_hint

_VECTOR_FACTORS = 8, 4


class Variant(NamedTuple):
    launch: Launch
    # The kernel may take each symbol for a multiple of its factor.
    factors: dict[sympy.Symbol, int]
    when: Gate


def is_baked() -> bool:
    """Whether the wrapper launches binaries itself, so that each variant needs its own call."""
    return bool(V.graph.cpp_wrapper or config.fx_wrapper)


def variants_of(launch: Launch) -> list[Variant]:
    """Those that some call may reach. The first whose gate is open runs."""
    variants = []
    for one in launch.variants:
        when = one.when.xreplace(V.graph.sizevars.replacements)
        if when is SHUT:
            continue
        for factors in _alignments(one.aligned, is_open_now(when)):
            are_multiples = in_order((0, Mod(*pair)) for pair in factors.items())
            variants.append(Variant(one, factors, when & are_multiples))
        if when is OPEN:
            break
    return variants


def _alignments(sizes: Sequence[Expr], is_expected: bool) -> list[dict[sympy.Symbol, int]]:
    """What a kernel may assume in order to move vectors, from the most to nothing."""
    symbols = sorted({s for x in sizes for s in V.graph.sizevars.simplify(x).free_symbols}, key=str)
    now = {
        symbol: next((f for f in _VECTOR_FACTORS if size_hint(symbol) % f == 0), 1)
        for symbol in symbols
    }
    wanted = [{symbol: factor for symbol, factor in now.items() if factor > 1}, {}]
    if not is_baked():  # Only there is a variant compiled when it is first needed.
        wanted.insert(0, dict.fromkeys(symbols, _VECTOR_FACTORS[0]))
    elif not is_expected:
        del wanted[0]
    return [factors for n, factors in enumerate(wanted) if factors not in wanted[:n]]
