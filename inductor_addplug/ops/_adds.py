"""`add` with an axis, and Ascend's row-expand add."""

import torch
from torch import Tensor

from ._checks import check_dtype, check_shape, check_tensors
from ._eager import apart_from, run

_BLOCK_BYTES = 32
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32}  # torch cannot add these
_ROW_DTYPES = (
    *(torch.int8, torch.int16, torch.int32, torch.uint8, torch.uint16, torch.uint32),
    *(torch.float16, torch.bfloat16, torch.float32),
)


def add(
    x: Tensor,
    y: Tensor,
    *,
    axis: int | None = None,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`x + alpha * y`, with the dimensions of the lower-rank operand starting at `axis`.

    With `axis` None or -1 the last dimensions line up, as in ordinary broadcasting.
    """
    check_tensors("add", x=x, y=y, **({} if out is None else {"out": out}))
    spare = abs(x.ndim - y.ndim)
    if axis is not None and axis != -1:
        if not isinstance(axis, int) or not 0 <= axis <= spare:
            raise IndexError(
                f"add: `axis` must lie between 0 and {spare} for ranks {x.ndim} and {y.ndim}, "
                f"but is {axis!r}"
            )
        widen = (..., *[None] * (spare - axis))
        x, y = (x, y[widen]) if y.ndim < x.ndim else (x[widen], y)
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"add: `x` and `y` must broadcast at axis={axis}, "
            f"but line up as {tuple(x.shape)} and {tuple(y.shape)}"
        )
    dtype = torch.promote_types(x.dtype, y.dtype)
    if isinstance(alpha, float) and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"add: `alpha` must be an integer for {dtype} operands, but is {alpha}")
    if out is not None:
        check_shape("add", "out", out, torch.broadcast_shapes(x.shape, y.shape))
        if _generality(dtype) > _generality(out.dtype):
            raise TypeError(f"add: `out` must be able to hold {dtype}, but has dtype {out.dtype}")
    return run(_add, apart_from(out, x), apart_from(out, y), alpha, out)


def _generality(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _add(x: Tensor, y: Tensor, alpha: float, out: Tensor | None) -> Tensor:
    result = torch.add(x, y, alpha=alpha)
    return result if out is None else out.copy_(result)


def row_expand_add(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Adds to each row of a `(rows, cols)` tile one value, or one 32-byte block repeated.

    Either operand may be the tile. Where both could, `out` decides, and without `out` the
    one-column operand is the one expanded.
    """
    op, tensors = "row_expand_add", {"a": a, "b": b, **({} if out is None else {"out": out})}
    check_tensors(op, **tensors)
    check_dtype(op, "a", a, _ROW_DTYPES)
    for name, tensor in tensors.items():
        check_dtype(op, name, tensor, [a.dtype])
        if tensor.ndim != 2 or tensor.shape[0] != a.shape[0]:
            raise ValueError(
                f"{op}: `{name}` must have two dimensions and as many rows as `a`, "
                f"but has shape {tuple(tensor.shape)}"
            )
    block = _BLOCK_BYTES // a.dtype.itemsize
    # The wider operand first: it is the tile unless `out` says otherwise.
    roles = [(a, b), (b, a)] if a.shape[1] >= b.shape[1] else [(b, a), (a, b)]
    roles = [(tile, row) for tile, row in roles if row.shape[1] == 1 or row.shape[1] == block]
    if not roles:
        raise ValueError(
            f"{op}: `a` or `b` must have 1 or {block} columns for {a.dtype}, "
            f"but they have {a.shape[1]} and {b.shape[1]}"
        )
    if out is not None:
        fitting = [(tile, row) for tile, row in roles if tile.shape[1] == out.shape[1]]
        roles = fitting or roles
        check_shape(op, "out", out, roles[0][0].shape)
    tile, row = roles[0]
    return run(_row_expand_add, apart_from(out, tile), apart_from(out, row), out)


def _row_expand_add(tile: Tensor, row: Tensor, out: Tensor | None) -> Tensor:
    dtype = tile.dtype
    if dtype in _SIGNED:
        tile, row = tile.view(_SIGNED[dtype]), row.view(_SIGNED[dtype])
    if row.shape[1] != 1:
        columns = torch.arange(tile.shape[1], device=tile.device)
        row = row[:, columns % (_BLOCK_BYTES // dtype.itemsize)]
    result = (tile + row).view(dtype) if dtype in _SIGNED else tile + row
    return result if out is None else out.copy_(result)
