"""The few operators that PyTorch cannot spell.

Under `torch.compile` they fuse like the built-in forms. In eager mode they run the same kernels
on a GPU or an NPU, and plain references on a CPU.
"""

from ._adds import add, row_expand_add
from ._fetch_add import fetch_add
from ._scans import linear_recurrence, scan

__all__ = ["add", "fetch_add", "linear_recurrence", "row_expand_add", "scan"]
