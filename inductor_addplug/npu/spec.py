"""What one call computes, in a form that holds for any sizes and strides.

A spec travels as text in its graph, so a graph from a cache needs nothing from its compilation.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..hardware.targets import Ascend

ROW_BYTES = 32  # the chip moves and computes whole blocks of this size

# For each dimension of a tensor, the axis of the iteration space that it follows: `~axis` if it
# does so backwards, and None if it follows none.
DimMap = Sequence[int | None]


@dataclass(frozen=True)
class IndexedDim:
    """A dimension that an index tensor addresses."""

    dim: int
    index: "Operand"
    wraps: bool  # a negative index counts from the end
    op: str  # whom an error names


@dataclass(frozen=True)
class Operand:
    tensor: str | None  # None: not in memory; the value is the position itself
    dtype: torch.dtype
    dim_map: DimMap
    indexed_dims: Sequence[IndexedDim] = ()
    repeats: bool = False  # its last dimension is one block, repeated along its axis


@dataclass(frozen=True)
class Stage:
    """Pointwise code. It may read `state0`, `state1`…, and a join also `next0`, `next1`…."""

    loads: Sequence[tuple[str, Operand]] = ()
    lines: Sequence[str] = ()
    results: Sequence[str] = ()
    stores: Sequence[tuple[str, Operand]] = ()
    scratch_bytes: int = 0  # of the Unified Buffer, for each element of a tile


@dataclass(frozen=True)
class KernelSpec:
    template: str
    chip: Ascend
    after: Stage  # from the states to the outputs
    outputs: Sequence[tuple[torch.dtype, int]] = ()  # each one's dtype and rank
    before: Stage = Stage()  # the values that enter the states
    join: Stage = Stage()  # of a scan
    states: Sequence[torch.dtype] = ()
    walked: Sequence[int] = ()  # the axis of a scan, or those of a scatter's entries
    destination: Operand | None = None  # where a scatter's entries go

    @property
    def has_indices(self) -> bool:
        loads = [*self.before.loads, *self.after.loads]
        return self.destination is not None or any(operand.indexed_dims for _, operand in loads)


_RECORDS = {record.__name__: record for record in (Ascend, KernelSpec, Operand, IndexedDim, Stage)}


def axis_of(entry: int) -> int:
    return max(entry, ~entry)


def to_text(spec: KernelSpec) -> str:
    def fields(record: Any) -> dict[str, Any]:
        if isinstance(record, torch.dtype):
            return {"torch": str(record).removeprefix("torch.")}
        return {type(record).__name__: list(vars(record).values())}

    return json.dumps(spec, default=fields)


def from_text(text: str) -> KernelSpec:
    def record(fields: dict[str, Any]) -> Any:
        ((kind, values),) = fields.items()
        return getattr(torch, values) if kind == "torch" else _RECORDS[kind](*values)

    return json.loads(text, object_hook=record)
