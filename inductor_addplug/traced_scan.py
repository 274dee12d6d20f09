"""How `ops.scan` by a function stands in Dynamo's graph.

Dynamo traces one step, and lifts out whatever the function closes over. It would refuse much of
that for torch's own scan, which we therefore call only later, when the backend runs the graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.fx import Node

from .library import needs_grad, scan_by_doubling
from .monoids import State

# It takes the values of two states, and then the outside values.
Combine = Callable[..., Sequence[Tensor]]


def traced_scan(join: Callable[[State, State], State], xs: State, dim: int) -> State:
    count = len(xs)

    def step(*states: Tensor) -> State:
        # Dynamo orders the operands by their first use, so each is used here.
        used = [state.clone() for state in states]
        joined = join(used[:count], used[count : 2 * count])
        pairs = zip(joined, used[2 * count :], strict=True)
        # Torch compares the strides of old and new states, even on axes of size one.
        return [_dense(new.to(x.dtype).expand_as(x)) for new, x in pairs]

    # A step keeps `dim`, with one element, so that outside tensors broadcast as against `xs`.
    firsts = [x.narrow(dim, 0, 1) for x in (*xs, *xs)]
    scan = functools.partial(_as_scan, count=count, dim=dim)
    return dynamo_bypassing_wrapper(scan, step, *firsts, *map(_dense, xs))


def is_traced_scan(node: Node) -> bool:
    if node.target is not dynamo_bypassing_wrapper:
        return False
    return getattr(_marks(node)[node.args[0]], "func", None) is _as_scan


def set_gradient(node: Node, attach: Callable[..., State]) -> None:
    """`attach(combine, dim, results, *operands)` gives the results their gradient."""
    marks, key = _marks(node), node.args[0]
    marks[key] = functools.partial(marks[key], attach=attach)


def _marks(node: Node) -> dict[str, Any]:
    return getattr(node.graph.owning_module, node.args[1].target).meta


def _as_scan(step: Combine, count: int, dim: int, attach: Any = None) -> Callable[..., State]:
    def scan(*operands: Any) -> State:
        places = [n for n, one in enumerate(operands) if isinstance(one, Tensor)][: 3 * count]
        others = [n for n in range(len(operands)) if n not in places]
        xs, outside = [operands[n] for n in places[-count:]], [operands[n] for n in others]

        def combine(*given: Any) -> Sequence[Tensor]:
            # The later state also lends the results their shape.
            values = *given[: 2 * count], *given[count:]
            by_place = dict(zip(places + others, values, strict=True))
            return step(*(by_place[n] for n in range(len(operands))))

        def join(earlier: State, later: State) -> State:
            return list(combine(*earlier, *later, *outside))

        # The function may detach an outside tensor, which only its results show.
        if not (needs_grad(xs) or (needs_grad(outside) and needs_grad(step(*operands)))):
            return _results(combine, xs, outside, dim)
        if attach is None:  # Torch's own gradient is quadratic in the length, and can be wrong.
            return scan_by_doubling(join, xs, dim)
        ys = attach(combine, dim, _results(combine, xs, outside, dim), *xs, *outside)
        # Backward reads the results, and the caller may update them in place.
        return [y.clone() for y in ys]

    return scan


def _results(combine: Combine, xs: State, outside: Sequence[Any], dim: int) -> State:
    steps = [x.detach().unsqueeze(0).transpose(0, dim + 1) for x in xs]
    # No operand may share memory with another.
    copies = [one.detach().clone() if isinstance(one, Tensor) else one for one in outside]
    results = torch.ops.higher_order.associative_scan(combine, steps, tuple(copies))
    return [result.transpose(0, dim + 1).squeeze(0) for result in results]


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
