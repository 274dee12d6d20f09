"""A guard against a fault in Triton's LLVM. Generated kernels import this.

LLVM pairs two different scalar operations into one vector shift or product. The lane that nobody
reads then overflows, though the operation is marked as one that cannot. The NVPTX back end trusts
the mark, and lets the overflow run into the other lane: a wrong address or value.
"""

import re
from typing import Any

from torch._inductor import codecache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from ..hardware.binaries import compile_binary
from . import faults

# Such an operation has a different constant in each lane.
_MARKED = re.compile(r"\b(shl|mul)(?: nuw| nsw)+( <\d+ x i(?:16|32)> %[\w.]+, <)")


def corrected(function: Any, meta: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Triton's options for a kernel without those marks. Dropping them is always sound."""
    if not faults.LANE_OVERFLOW.is_present:
        return options
    llvm_ir = compile_binary(function, meta, options).asm.get("llir", "")
    unmarked, count = _MARKED.subn(r"\1\2", llvm_ir)
    return options | {"ir_override": codecache.write(unmarked, "llir")[1]} if count else options


class Guarded(CachingAutotuner):
    def _create_compile_options(self, config: Any, meta: dict[str, Any]) -> dict[str, Any]:
        return corrected(self.fn, meta, super()._create_compile_options(config, meta))


def guard(kernel: CachingAutotuner) -> None:
    """For stock's kernels, whose decorators offer no choice of class."""
    if type(kernel) is CachingAutotuner and kernel.device_props.type == "cuda":
        kernel.__class__ = Guarded
