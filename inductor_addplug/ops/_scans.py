"""`scan` and `linear_recurrence`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import library, monoids
from ..graph.nodes import DTYPES, FLOAT_DTYPES
from ..hardware.targets import DEVICE_TYPES, interpreting
from ..monoids import State
from ..traced_scan import traced_scan
from ._checks import check_broadcasts, check_dtype, check_shape, check_tensors, checked_dim
from ._eager import inclusive_scan, is_transformed, run

_INTERPRETING = interpreting()


def scan(
    xs: Tensor | Sequence[Tensor],
    dim: int,
    combine: str | Callable[[Any, Any], Any] = "sum",
    *,
    reverse: bool = False,
    exclusive: bool = False,
    starts: Tensor | None = None,
    identity: Any = None,
) -> Any:
    """Running combinations along `dim`, of one tensor or of a tuple. Each keeps its dtype.

    `combine` is "sum", "prod", "max", "min", "logsumexp", or an associative pointwise function of
    an earlier and a later state, each shaped like `xs`. An exclusive scan begins with `identity`
    (a number, or one for each tensor), which a function needs to be given. The scan begins anew
    at each position where `starts` is true, whichever way it runs.
    """
    op, is_single = "scan", not isinstance(xs, tuple | list)
    tensors: list[Any] = list(xs) if isinstance(xs, tuple | list) else [xs]
    if not tensors:
        raise ValueError(f"{op}: `xs` must hold at least one tensor")
    named = {"xs" if is_single else f"xs[{i}]": tensor for i, tensor in enumerate(tensors)}
    check_tensors(op, **named, **({} if starts is None else {"starts": starts}))
    if not callable(combine) and combine not in monoids.OPERATORS:
        names = ", ".join(monoids.OPERATORS)
        raise ValueError(f"{op}: `combine` must be a function or one of {names}, not {combine!r}")
    shape = tensors[0].shape
    for name, tensor in named.items():
        check_dtype(op, name, tensor, FLOAT_DTYPES if combine == "logsumexp" else DTYPES)
        check_shape(op, name, tensor, shape)
    dim = checked_dim(op, dim, len(shape))
    starts = None if starts is None else _checked_starts(op, starts, shape, dim)
    fills = _first_values(tensors, combine, identity) if exclusive else None
    constants: dict[str, Any] = {"dim": dim, "is_single": is_single, "reverse": reverse}
    if callable(combine) and _closure_needs_grad(combine, tensors, dim, is_single):
        results = _scan(tensors, combine, starts, fills, **constants)
    else:
        results = run(_scan, tensors, combine, starts, fills, **constants)
    return results[0] if is_single else tuple(results)


def _checked_starts(op: str, starts: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    check_dtype(op, "starts", starts, [torch.bool])
    if starts.ndim == 1:
        starts = starts[(..., *[None] * (len(shape) - 1 - dim))]
    check_broadcasts(op, "starts", starts, shape)
    return starts


def _first_values(tensors: list[Tensor], combine: Any, identity: Any) -> list[Any]:
    if identity is None:
        if callable(combine):
            raise ValueError("scan: `identity` must be given for an exclusive scan by a function")
        return [monoids.identity_of(combine, tensor.dtype) for tensor in tensors]
    fills = list(identity) if isinstance(identity, tuple | list) else [identity] * len(tensors)
    if len(fills) != len(tensors) or not all(isinstance(fill, int | float) for fill in fills):
        raise ValueError(f"scan: `identity` must be one number or {len(tensors)}, not {identity!r}")
    return fills


def _closure_needs_grad(combine: Any, xs: list[Tensor], dim: int, is_single: bool) -> bool:
    """Whether the function uses an outside tensor that needs a gradient."""
    if not torch.is_grad_enabled():
        return False
    empty = tuple(x.detach().narrow(dim, 0, 0) for x in xs)
    return library.needs_grad(combine(empty[0], empty[0]) if is_single else combine(empty, empty))


def _scan(
    xs: list[Tensor],
    combine: Any,
    starts: Tensor | None,
    fills: list[Any] | None,
    *,
    dim: int,
    is_single: bool,
    reverse: bool,
) -> list[Tensor]:
    starts = None if starts is None else starts.expand(xs[0].shape)
    if fills is not None:
        xs = [library.shifted(x, dim, fill, reverse) for x, fill in zip(xs, fills, strict=True)]
        if starts is not None:
            xs = [x.masked_fill(starts, fill) for x, fill in zip(xs, fills, strict=True)]
    if isinstance(combine, str):
        return [inclusive_scan(x, dim, combine, None, starts, reverse) for x in xs]

    def by_function(_: Any, earlier: State, later: State) -> State:
        if is_single:
            return [combine(earlier[0], later[0])]
        return list(combine(tuple(earlier), tuple(later)))

    # Scans by doubling need no identity, and the templates make one up.
    monoid = monoids.Monoid(tuple(x.dtype for x in xs), (), by_function)
    monoid = monoid if starts is None else monoids.segmented(monoid)

    def join(earlier: State, later: State) -> State:
        return monoid.combine(monoids.EagerArithmetic(), earlier, later)

    states = [*xs] if starts is None else [*xs, starts]
    states = [state.flip(dim) if reverse else state for state in states]
    # Outside Dynamo, nothing could hand an outside tensor its gradient.
    is_traced = torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_compiling() and not _closure_needs_grad(combine, xs, dim, is_single)
    )
    has_templates = xs[0].device.type in DEVICE_TYPES or _INTERPRETING
    if is_traced and has_templates and not is_transformed() and xs[0].shape[dim] > 1:
        results = traced_scan(join, states, dim)
    else:
        results = library.scan_by_doubling(join, [x.clone() for x in states], dim)
    return [result.flip(dim) if reverse else result for result in results[: len(xs)]]


def linear_recurrence(
    gate: Tensor,
    x: Tensor,
    dim: int,
    *,
    initial: Tensor | None = None,
    reverse: bool = False,
    starts: Tensor | None = None,
) -> Tensor:
    """`h[t] = gate[t] * h[t-1] + x[t]` along `dim`; with `reverse`, from the far end.

    `gate` broadcasts to `x`. `initial`, the state before the first step, broadcasts to the shape
    of `x` without `dim`, and is zero if omitted. Where `starts` is true, as in `scan`, the state
    before the step is `initial` again.
    """
    op, tensors = "linear_recurrence", {"x": x, "gate": gate}
    tensors |= {} if initial is None else {"initial": initial}
    check_tensors(op, **tensors, **({} if starts is None else {"starts": starts}))
    for name, tensor in tensors.items():
        check_dtype(op, name, tensor, FLOAT_DTYPES)
    dim = checked_dim(op, dim, x.ndim)
    check_broadcasts(op, "gate", gate, x.shape)
    if initial is not None:
        if initial.ndim == x.ndim:
            initial = initial.squeeze(dim)
        check_broadcasts(op, "initial", initial, (*x.shape[:dim], *x.shape[dim + 1 :]))
    starts = None if starts is None else _checked_starts(op, starts, x.shape, dim)
    return run(_linear_recurrence, gate, x, initial, starts, dim=dim, reverse=reverse)


def _linear_recurrence(
    gate: Tensor,
    x: Tensor,
    initial: Tensor | None,
    starts: Tensor | None,
    *,
    dim: int,
    reverse: bool,
) -> Tensor:
    dtype, length = torch.promote_types(gate.dtype, x.dtype), x.shape[dim]
    gate, x = gate.to(dtype).expand(x.shape), x.to(dtype)
    if initial is not None:
        steps = torch.arange(length, device=x.device)[(..., *[None] * (x.ndim - 1 - dim))]
        is_first = steps == (length - 1 if reverse else 0)
        is_first = is_first if starts is None else is_first | starts
        state = initial.expand((*x.shape[:dim], *x.shape[dim + 1 :])).unsqueeze(dim)
        x = torch.where(is_first, torch.addcmul(x, gate, state).to(dtype), x)
    starts = None if starts is None else starts.expand(x.shape)
    return inclusive_scan(x, dim, "sum", gate, starts, reverse)
