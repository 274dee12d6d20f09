"""A guard against a fault in the LLVM of Triton 3.6. Generated kernels import this.

LLVM pairs two different scalar operations into one vector shift or product. The lane that nobody
reads then overflows, though the operation is marked as one that cannot. The NVPTX back end trusts
the mark, and lets the overflow run into the other lane: a wrong address or value.
"""

import re
from typing import Any

from torch._inductor import codecache
from torch._inductor.runtime.triton_compat import ASTSource, GPUTarget, triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from ..hardware.targets import WARP

# Such an operation has a different constant in each lane.
_MARKED = re.compile(r"\b(shl|mul)(?: nuw| nsw)+( <\d+ x i(?:16|32)> %[\w.]+, <)")


class Guarded(CachingAutotuner):
    def _create_compile_options(self, config: Any, meta: dict[str, Any]) -> dict[str, Any]:
        """Dropping the marks is always sound. With none to drop, the caller finds this binary."""
        options: dict[str, Any] = super()._create_compile_options(config, meta)
        source = ASTSource(self.fn, meta["signature"], meta["constants"], meta["configs"][0])
        kernel = triton.compile(source, GPUTarget("cuda", meta["cc"], WARP), options)
        unmarked, count = _MARKED.subn(r"\1\2", kernel.asm.get("llir", ""))
        return options | {"ir_override": codecache.write(unmarked, "llir")[1]} if count else options


def guard(kernel: CachingAutotuner) -> None:
    """For stock's kernels, whose decorators offer no choice of class."""
    if type(kernel) is CachingAutotuner and kernel.device_props.type == "cuda":
        kernel.__class__ = Guarded
