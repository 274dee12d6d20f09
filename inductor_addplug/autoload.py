"""`ADDPLUG=1`. This runs at the end of every `import torch`, so it imports nothing heavy."""

import os
import warnings


def autoload() -> None:
    switch = os.environ.get("ADDPLUG")
    if not switch:
        return

    import torch

    from .settings import parse_switch
    from .versions import unsupported_reason

    # An exception here would break `import torch`.
    try:
        if not parse_switch("ADDPLUG", switch):
            return
        problem = unsupported_reason()
    except ValueError as error:
        problem = str(error)
    if problem:
        with warnings.catch_warnings():
            warnings.filterwarnings("default", module=__name__)  # even under `-W error`
            warnings.warn(f"{problem}: torch.compile runs stock Inductor", stacklevel=1)
        return

    from .default_backend import InductorWithAddplug

    torch._TorchCompileInductorWrapper = InductorWithAddplug
