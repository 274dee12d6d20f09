"""Stock's scan kernel, in its one-piece form."""

from typing import Any

from torch._inductor import ir

from . import faults


class UnsplitScan(ir.Scan):
    """Stock's split scan does not repeat its bits, and on some layouts does not compile."""

    @classmethod
    def num_splits(cls, *args: Any, **kwargs: Any) -> tuple[Any, int]:
        hint, splits = super().num_splits(*args, **kwargs)
        return hint, 1 if faults.SPLIT_SCAN.is_present else splits
