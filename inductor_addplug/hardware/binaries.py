"""Compiling one config of a Triton kernel, without loading it on a card."""

from typing import Any

from torch._inductor.runtime.triton_compat import ASTSource, GPUTarget, triton

from .targets import WARP


def compile_binary(function: Any, meta: dict[str, Any], options: dict[str, Any]) -> Any:
    """`meta` and `options` are Inductor's. Its own compilation then finds this one in the cache."""
    source = ASTSource(function, meta["signature"], meta["constants"], meta["configs"][0])
    return triton.compile(source, GPUTarget(meta["device_type"], meta["cc"], WARP), options)
