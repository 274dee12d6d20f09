"""What plain `torch.compile` uses under `ADDPLUG=1`. Pickled models refer to it by this name."""

from typing import Any

import torch

from .settings import split_options


class InductorWithAddplug(torch._TorchCompileInductorWrapper):
    def __init__(self, mode: str | None, options: Any, *args: Any, **kwargs: Any) -> None:
        from .backend import load_compiler

        self.addplug_options, options = split_options(options)
        super().__init__(mode, options, *args, **kwargs)
        load_compiler(self.config)

    def __eq__(self, other: Any) -> bool:
        is_ours = isinstance(other, InductorWithAddplug)
        return is_ours and super().__eq__(other) and self.addplug_options == other.addplug_options

    def __call__(self, graph: Any, inputs: Any, *, config_patches: Any = None) -> Any:
        from .backend import compile_graph

        patches = {**self.config, **(config_patches or {})}
        return compile_graph(graph, inputs, self.addplug_options, patches)
