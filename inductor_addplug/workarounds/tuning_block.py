"""The block that tunes while compiling launches every kernel, on tensors that it makes up."""

from collections.abc import Callable

from torch._inductor import config
from torch._inductor.virtualized import V

from . import faults


def keep_out_of_tuning_block(name: str, save: Callable[..., None]) -> None:
    """`save` is the kernel's method that hands over its binary without a launch."""
    wrapper = V.graph.wrapper_code
    if faults.TUNING_BLOCK.is_present and config.triton.autotune_at_compile_time:
        wrapper.kernel_autotune_names.add(name)
        if V.graph.cpp_wrapper:
            wrapper.kernel_autotune_calls.writeline(f"{name}.{save.__name__}()")
