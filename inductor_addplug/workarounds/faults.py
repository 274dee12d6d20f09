"""The upstream faults that we work round, and the releases that have them.

`tests/support/stock_faults.py` shows each on stock. A workaround is needed only where its fault
is present, and goes once the oldest supported release has the fix.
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


_TORCH = "https://github.com/pytorch/pytorch/"

# These are corrected in `stock_kernel.py`.
MASKED_STORE_CACHE = Fault("torch", "2.14", _TORCH + "pull/189896")
MASKED_BOOL_SCALAR = Fault("torch")
UNMASKED_CONSTANT_LOAD = Fault("torch")
UNMASKED_EMPTY_REDUCTION = Fault("torch", "2.12")
NARROW_INDEX_PRODUCT = Fault("torch")
# These are in `partitioner.py`.
RECOMPUTE_AFTER_OVERWRITE = Fault("torch", None, _TORCH + "pull/197039")
SAVED_FALSE_STRIDES = Fault("torch", "2.12", _TORCH + "issues/180164")
SAVED_FIXED_STRIDES = Fault("torch", "2.15")
# These are in `alpha.py`.
STALE_ALPHA = Fault("torch", "2.15", _TORCH + "issues/194976")
BOOL_ALPHA = Fault("torch")
# Each of these has a module of its own.
CONSTANT_CUMSUM = Fault("torch", "2.15", _TORCH + "pull/193422")
FLIP_OF_RESHAPE = Fault("torch", "2.14", _TORCH + "pull/190966")
LATE_CPP_BACKWARD = Fault("torch")
PADDED_OUTPUT = Fault("torch")
RETURNED_VIEWS = Fault("torch")
SECOND_UPDATE = Fault("torch", "2.15")
SPLIT_SCAN = Fault("torch", None, _TORCH + "issues/180221")
STRIDED_INDEX_FILL = Fault("torch", "2.12")
TUNING_BLOCK = Fault("torch", "2.16", _TORCH + "issues/192143")
LANE_OVERFLOW = Fault("triton", "3.7")
INTERPRETER = Fault("triton")
# These take one line, in `scatter/tiling.py` and in `came_from` in `graph/nodes.py`.
SCAN_SHORTER_THAN_A_VECTOR = Fault("triton", "3.7")
COPIED_ORIGINAL_ATEN = Fault("torch", "2.16")
# `ops.fetch_add` avoids this one itself, since it must be right under other backends too.
UNMASKED_LONE_STORE = Fault("torch")
