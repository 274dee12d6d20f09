"""One function under each backend, apart from each other and from the user's own compilations."""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._inductor.compile_fx import compile_fx

from ..backend import addplug
from ..hardware.targets import interpreting
from ..settings import read_settings, split_options, with_launcher
from ..versions import require_triton
from ..workarounds.cpp_backward import compiling_backward_early


class Compilation:
    def __init__(
        self, fn: Any, name: str, backend: Callable[..., Any], dynamic: bool | None, launcher: str
    ) -> None:
        def counted(graph: torch.fx.GraphModule, inputs: Any) -> Any:
            self.graphs += 1
            return backend(graph, inputs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        counted.__name__ = name  # Dynamo's messages show it.
        self.launcher, self.graphs = launcher, 0
        self.traced: list[CodeType] = []
        self._sizes_seen: Any = defaultdict(pgo.CodeState)
        # Dynamo keeps its graphs with the outermost code. With code of our own there, only a graph
        # break makes it touch the user's.
        entry = FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        self.run = torch.compile(entry, backend=counted, dynamic=dynamic)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(code: CodeType, _: CodeType) -> None:
            if threading.get_ident() == thread:  # Other threads compile other models.
                self.traced.append(code)

        with (
            convert_frame.register_bytecode_hook(note),
            # A size that another compilation has seen change would be dynamic here too.
            patch.object(pgo, "_CODE_STATE", self._sizes_seen),
            # Either setting could make Dynamo run eager in a backend's name.
            torch._dynamo.config.patch(recompile_limit=sys.maxsize, suppress_errors=False),
        ):
            yield


@contextlib.contextmanager
def compiled_twice(
    fn: Any, mode: str | None, options: Mapping[str, Any] | None, dynamic: bool | None
) -> Iterator[dict[str, Compilation]]:
    """A bad setting raises here, so that it does not pass for one backend's failure."""
    ours, theirs = split_options(options)
    patches = torch._TorchCompileInductorWrapper(mode, theirs, dynamic).config
    launcher = with_launcher(read_settings(ours), patches).launcher
    under = partial(Compilation, _uncompiled(fn), dynamic=dynamic, launcher=launcher)
    compilations = {
        "stock": under("inductor", _stock(patches)),
        "addplug": under("addplug", partial(addplug, mode=mode, options=options)),
    }
    try:
        yield compilations
    finally:
        # These graphs must not count against the user's recompile limit.
        for compilation in compilations.values():
            for code in compilation.traced:
                torch._dynamo.reset_code(code)


def _stock(patches: Mapping[str, Any]) -> Callable[..., Any]:
    """It goes round `backend="inductor"`, which is the plugin under `ADDPLUG=1`."""
    if interpreting():
        require_triton()
        from ..workarounds import interpreter

        interpreter.install()
        patches = {**patches, "cpu_backend": "triton"}  # Stock too then runs a GPU's kernels.

    def stock(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        with compiling_backward_early(patches):
            return compile_fx(graph, inputs, config_patches=dict(patches))

    return stock


def _uncompiled(fn: Any) -> Any:
    """After a graph break, a compiled function would go back to its own backend."""
    if isinstance(fn, eval_frame.OptimizedModule):
        return _uncompiled(fn._orig_mod)
    if isinstance(fn, torch.nn.Module):
        return fn if fn._compiled_call_impl is None else fn._call_impl
    return eval_frame.innermost_fn(fn)
