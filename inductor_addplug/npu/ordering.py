"""A scatter's entries, sorted by row with the device's own sort."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .plan import Plan, out_of_bounds

# torch_npu sorts integers on the chip's slow control CPU, so keys are floats while they are exact.
_EXACT_FLOATS = 2**24


def sort_entries(
    plan: Plan, entries: Mapping[int, int], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`entries` gives the extent of each of their axes."""
    assert plan.sorted_by
    sizes, device = list(entries.values()), tensors["out0"].device
    rows = torch.zeros(sizes, dtype=torch.int64, device=device)
    for dim, (axis, extent) in enumerate(entries.items()):
        if stride := plan.sorted_by.stride(axis):
            positions = torch.arange(extent, device=device)
            rows.movedim(dim, -1).add_(positions, alpha=stride)
    for lookup in plan.sorted_by.indirect:
        strides = [lookup.indices.stride(axis) for axis in entries]
        index = tensors[str(lookup.indices.tensor)].as_strided(sizes, strides).long()
        if lookup.indexed_dim.wraps:
            index = torch.where(index < 0, index + lookup.size, index)
        if ((index < 0) | (index >= lookup.size)).any():
            raise out_of_bounds(lookup)
        rows.add_(index, alpha=lookup.stride)

    dtype = torch.float32 if plan.row_count <= _EXACT_FLOATS else torch.int64
    keys, order = rows.flatten().to(dtype).sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(plan.row_count + 1, device=device).to(dtype))
    return {"row_numbers": rows, "keys": keys, "order": order, "starts": starts}


def last_entries(ordering: Mapping[str, Tensor], out: Tensor) -> None:
    """For each entry, the last one that goes to its row."""
    ends = ordering["starts"][ordering["row_numbers"] + 1]
    out.copy_(ordering["order"][ends - 1])
