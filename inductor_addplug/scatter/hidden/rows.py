"""A table whose rows are about to be read whole, and out of turn."""

import torch
from torch._inductor import dependencies, ir, lowering

from ...inductor.buffers import reader, stored
from ...inductor.launch import freeze_reads
from ...inductor.sizes import Expr


@torch.library.custom_op("addplug::_with_dense_rows", mutates_args=())
def with_dense_rows(table: torch.Tensor) -> torch.Tensor:
    """The same matrix. It is copied only if a row's columns would be read from far apart."""
    return table.clone(memory_format=torch.contiguous_format)


with_dense_rows.register_fake(lambda table: table.new_empty(table.shape))


@lowering.register_lowering(torch.ops.addplug._with_dense_rows.default, type_promotion_kind=None)
def _lower(table: ir.TensorBox) -> ir.TensorBox:
    copy, load, extents = lowering.clone(table), reader(table), table.get_size()
    freeze_reads(load, extents)

    def addresses(shift: int) -> list[Expr]:
        accesses = dependencies.extract_read_writes(
            lambda at: load(at[0], at[1] + shift), extents, normalize=False
        )
        return [read.index for read in accesses.reads]

    # A step that is not plainly 0 or 1 would also keep a row from being loaded as vectors.
    steps = (after - before for before, after in zip(addresses(0), addresses(1), strict=False))
    return copy if extents[1] == 1 or all(step in (0, 1) for step in steps) else stored(copy)
