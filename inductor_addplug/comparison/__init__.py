"""`compare`: run the user's function under stock Inductor and under the plugin."""

from collections.abc import Callable, Mapping
from typing import Any

from ..versions import unsupported_reason
from .records import Comparison


def compare(
    fn: Callable[..., Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
) -> Callable[..., Comparison]:
    """A function that compiles `fn` with both backends, runs them in turns, and returns the report.

    A step is a call of `fn`, and its backward if a result needs a gradient. Afterwards the inputs,
    weights, gradients and random state are as they were.
    """
    if not callable(fn):
        raise TypeError(f"compare needs a function or a module, but got {type(fn).__name__}")

    def run(*args: Any, **kwargs: Any) -> Comparison:
        if problem := unsupported_reason():
            raise RuntimeError(problem)
        # These build on names that only the supported releases have.
        from .compiling import compiled_twice
        from .contest import contest

        with compiled_twice(fn, mode, options, dynamic) as compilations:
            return contest(compilations, fn, args, kwargs)

    return run
