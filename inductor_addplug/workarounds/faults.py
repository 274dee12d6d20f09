"""The upstream faults that we work round, and the releases that have them.

`tests/support/stock_faults.py` shows each on stock. A workaround stays off where its fault is
fixed, and goes once the oldest supported release has the fix.
"""

from typing import NamedTuple

from ..versions import is_before


class Fault(NamedTuple):
    package: str
    fixed_in: str | None = None  # None means that the newest supported release has it.
    link: str | None = None

    @property
    def is_present(self) -> bool:
        return self.fixed_in is None or is_before(self.package, self.fixed_in)


MASKED_STORE_CACHE = Fault("torch")
UNMASKED_EMPTY_REDUCTION = Fault("torch")
NARROW_INDEX_PRODUCT = Fault("torch")
LANE_OVERFLOW = Fault("triton")
SPLIT_SCAN = Fault("torch")
STALE_ALPHA = Fault("torch")
BOOL_ALPHA = Fault("torch")
QUADRATIC_CUMPROD_GRADIENT = Fault("torch")
CONSTANT_CUMSUM = Fault("torch")
FLIP_OF_RESHAPE = Fault("torch")
RECOMPUTE_AFTER_OVERWRITE = Fault("torch")
SAVED_FALSE_STRIDES = Fault("torch")
SCAN_OF_ONE_ELEMENT = Fault("triton")
TUNING_BLOCK_RUNS_ALL = Fault("torch", "2.16")
