"""The `torch.compile` backend: stock Inductor, with our hooks patched into one compilation."""

import hashlib
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from . import report
from .hardware.targets import interpreting
from .settings import (
    FAMILIES,
    Settings,
    read_settings,
    split_options,
    with_launcher,
    with_torch_modes,
)
from .versions import require_triton, unsupported_reason

# The rest of the package builds on Inductor's private names, so it is imported only inside these
# functions, and only once the version of torch is known to have them.


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    our_options: Mapping[str, Any],
    patches: Mapping[str, Any],
) -> Callable[..., Any]:
    _start_compile_workers(inputs, patches)
    from torch._inductor.compile_fx import compile_fx

    from . import hooks, npu_backend
    from .workarounds import index_fill
    from .workarounds.cpp_backward import compiling_backward_early

    settings = with_launcher(read_settings(our_options), patches)
    # 1. Dynamo's graph: correct what autograd would trace wrongly.
    hooks.correct_captured(graph, settings)
    with npu_backend.prepared(graph, patches), compiling_backward_early(patches):
        table = None if "scatter" in settings.disable else index_fill.decompositions(patches)
        hooked = _with_hooks(settings, patches, inputs)
        return compile_fx(graph, inputs, config_patches=hooked, decompositions=table)


def _with_hooks(
    settings: Settings, patches: Mapping[str, Any], inputs: Sequence[Any] = ()
) -> dict[str, Any]:
    from . import hooks
    from .inductor.custom_passes import chain_passes

    passes = chain_passes(
        patches,
        _cache_key(settings, patches, inputs),
        # 2. The joint graph: choose what backward saves, and what it computes again.
        before_partition=partial(hooks.plan_backward, settings=settings),
        # 3. Forward, then backward: claim the NPU's sites, and those that a pattern would spoil.
        before_patterns=partial(hooks.claim_early, settings=settings),
        # 4. The same graphs: claim scatters and scans, which Inductor then lowers through us.
        after_patterns=partial(hooks.claim, settings=settings),
        # 5. The scheduler: write our launches, and the fused pointwise kernels that hold an add.
        before_fusion=partial(hooks.schedule, settings=settings),
    )
    return {**patches, **_interpreter_patches(settings), **passes}


class _Backend:
    __name__ = "addplug"

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        compiled = compile_graph(graph, inputs, *_parse_arguments(mode, options))
        if getattr(compiled, "serialize", None) is None:
            return compiled
        # For `aot_compile`, Dynamo adds this wrapper itself only if the backend is stock's.
        from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

        return BundledAOTAutogradSerializableCallable(compiled)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


addplug = _Backend()


def inductor_configs(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The Inductor settings that turn the plugin on, for AOTInductor's `inductor_configs=`."""
    ours, patches = _parse_arguments(None, options)
    settings = with_launcher(read_settings(ours), {"cpp_wrapper": True, **patches})
    return _with_hooks(settings, patches)


def load_compiler(patches: Mapping[str, Any]) -> None:
    """It runs in `torch.compile()` itself, where stock too imports Inductor.

    The parent of the compile workers takes seconds to start, and we have more kernels for them
    than stock has. It forks no worker until a compilation wakes it.
    """
    if unsupported_reason():  # The first call raises it.
        return
    from torch._inductor import async_compile, config

    if torch.cuda.is_initialized():
        with config.patch(patches):
            async_compile.AsyncCompile.warm_pool()
    importlib.import_module("torch._inductor.compile_fx")


def _start_compile_workers(inputs: Sequence[Any], patches: Mapping[str, Any]) -> None:
    """Until they are up, kernels compile one by one."""
    from torch._inductor import async_compile, config

    if any(isinstance(given, torch.Tensor) and given.is_cuda for given in inputs):
        with config.patch(patches):
            async_compile.AsyncCompile.wakeup()


def _parse_arguments(
    mode: str | None, options: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our options, and Inductor's patches as stock would expand and check them."""
    if problem := unsupported_reason():
        raise RuntimeError(problem)
    ours, stock = split_options(options)
    return ours, torch._TorchCompileInductorWrapper(mode, stock, None).config


def _interpreter_patches(settings: Settings) -> dict[str, Any]:
    """Under Triton's interpreter, tensors on the CPU get the kernels of a GPU."""
    if not interpreting():
        return {}
    require_triton()
    from .workarounds import interpreter

    interpreter.install()
    return {} if settings.disable == FAMILIES else {"cpu_backend": "triton"}


def _cache_key(settings: Settings, patches: Mapping[str, Any], inputs: Sequence[Any]) -> str | None:
    """Decisions are made while compiling, so whoever watches them gets no key, and no cache."""
    from torch._inductor import config

    from .graph.guards import bounded_symbols, marked_symbols
    from .graph.shapes import size_hint

    # A scan's bits follow its tiles, so where they must repeat, no plan for other sizes will do.
    with config.patch(patches):
        must_repeat = with_torch_modes(settings).deterministic
    sizes = [size_hint(one) for one in inputs if must_repeat and isinstance(one, torch.SymInt)]
    marks = [sorted(map(str, symbols)) for symbols in (bounded_symbols(), marked_symbols())]
    facts = _source_hash(), settings, interpreting(), marks, sizes
    return None if report.is_watched() else repr((facts, _shared_memory(inputs)))


def _shared_memory(inputs: Sequence[Any]) -> list[list[tuple[int, Any]]]:
    """The inputs of each storage that has several. Torch's own key would miss that they overlap."""
    places = defaultdict(list)
    for number, one in enumerate(inputs):
        if isinstance(one, torch.Tensor) and torch._C._has_storage(one):
            places[one.untyped_storage()._cdata].append((number, one.storage_offset()))
    return [sharing for sharing in places.values() if len(sharing) > 1]


@cache
def _source_hash() -> str:
    package = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")]):
        digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()
