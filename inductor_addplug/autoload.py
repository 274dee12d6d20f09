"""`ADDPLUG=1`. This runs at the end of every `import torch`, so it imports nothing heavy."""

import os
import warnings
from typing import Any


def autoload() -> None:
    switch = os.environ.get("ADDPLUG", "")
    if switch in ("", "0"):
        return

    import torch

    from .settings import split_options
    from .versions import complaint

    # An exception here would break `import torch`.
    problem = complaint() if switch == "1" else f"ADDPLUG is {switch!r}; valid values are 0 and 1"
    if problem:
        with warnings.catch_warnings():
            warnings.filterwarnings("default", module=__name__)  # even under `-W error`
            warnings.warn(f"{problem}: torch.compile runs stock Inductor", stacklevel=1)
        return

    class InductorWithAddplug(torch._TorchCompileInductorWrapper):
        def __init__(self, mode: str | None, options: Any, *args: Any, **kwargs: Any) -> None:
            from .backend import load_compiler

            self.addplug_options, options = split_options(options)
            super().__init__(mode, options, *args, **kwargs)
            load_compiler(self.config)

        def __eq__(self, other: Any) -> bool:
            return super().__eq__(other) and self.addplug_options == other.addplug_options

        def __call__(self, graph: Any, inputs: Any, *, config_patches: Any = None) -> Any:
            from .backend import compile_graph

            patches = {**self.config, **(config_patches or {})}
            return compile_graph(graph, inputs, self.addplug_options, patches)

    torch._TorchCompileInductorWrapper = InductorWithAddplug
