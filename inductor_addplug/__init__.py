"""Fused Triton templates for the adds, scatters and scans under `torch.compile`."""

# `import torch` imports this package, so the public names load on first use.
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops
    from .backend import inductor_configs
    from .comparison import compare
    from .inspection import explain

__all__ = ["compare", "explain", "inductor_configs", "ops"]

_HOMES = {"compare": ".comparison", "explain": ".inspection", "inductor_configs": ".backend"}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
