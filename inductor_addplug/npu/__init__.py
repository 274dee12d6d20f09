"""Ascend: **graph nodes → spec** while compiling, and **spec → launches** when the sizes are known.

torch_npu rewrites Inductor's lowerings and scheduler, so nothing here builds on them. A site and
its neighbours become one call of an operator of ours, which launches plain Triton kernels.
"""

from . import adds, scans, scatters

__all__ = ["adds", "scans", "scatters"]
