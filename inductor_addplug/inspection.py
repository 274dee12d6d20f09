"""`explain`: compile a function and report what happened at each site."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config

from .backend import addplug
from .report import Report, collecting


def explain(
    fn: Callable[..., Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
) -> Callable[..., Report]:
    """A function that compiles `fn`, runs its forward once, and returns the report.

    Backward graphs are compiled for the report, but not run.
    """

    def run(*args: Any, **kwargs: Any) -> Report:
        frames = []

        # A backend that Dynamo has never seen, so that nothing compiled earlier is reused.
        def watched(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            frames.append(torch._guards.TracingContext.get().traced_code[0])
            return addplug(graph, inputs, mode=mode, options=options)

        with (
            collecting() as report,
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            torch._dynamo.config.patch(recompile_limit=sys.maxsize),
        ):
            try:
                torch.compile(fn, backend=watched, dynamic=dynamic)(*args, **kwargs)
            finally:
                # These compilations must not count against the user's recompile limit.
                for code in frames:
                    torch._dynamo.reset_code(code)
        return report

    return run
