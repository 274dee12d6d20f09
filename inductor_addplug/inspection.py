"""`explain`: compile a function and report what happened at each site."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config

from .backend import addplug
from .report import Report
from .versions import unsupported_reason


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
        if problem := unsupported_reason():
            raise RuntimeError(problem)
        from .survey import surveying  # It builds on names that only the supported releases have.

        # A backend that Dynamo has never seen, so that nothing compiled earlier is reused.
        def watched(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            survey.traced.append(torch._guards.TracingContext.get().traced_code[0])
            return addplug(graph, inputs, mode=mode, options=options)

        # If Dynamo once gave up on the function, it would skip it now without saying why.
        if code := getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None):
            torch._dynamo.reset_code(code)
        with (
            surveying(fn, sys._getframe()) as survey,
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            torch._dynamo.config.patch(recompile_limit=sys.maxsize),
        ):
            try:
                torch.compile(fn, backend=watched, dynamic=dynamic)(*args, **kwargs)
            finally:
                # These compilations must not count against the user's recompile limit.
                for code in survey.traced:
                    torch._dynamo.reset_code(code)
        return survey.report()

    return run
