"""A backward that is compiled late lacks the settings that go with the option `cpp_wrapper`.

No binary of its kernels is then kept, and the compilation fails.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch._functorch import config

from . import faults


def compiling_backward_early(patches: Mapping[str, Any]) -> AbstractContextManager[Any]:
    if faults.LATE_CPP_BACKWARD.is_present and patches.get("cpp_wrapper"):
        return config.patch(force_non_lazy_backward_lowering=True)
    return nullcontext()
