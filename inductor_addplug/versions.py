"""The torch releases whose private Inductor interfaces this package knows."""

import importlib
import re
from importlib.util import find_spec

import torch

OLDEST, NEWEST = "2.11", "2.16"


def unsupported_reason() -> str | None:
    """What is wrong with the installed torch, if anything."""
    if _release(OLDEST) <= _release(torch.__version__) <= _release(NEWEST):
        return None
    return (
        f"inductor-addplug supports torch {OLDEST} to {NEWEST}, "
        f"but torch {torch.__version__} is installed"
    )


def require_triton() -> None:
    if find_spec("triton") is None:
        raise RuntimeError(
            "inductor-addplug needs Triton, which is not installed. For a GPU, reinstall the CUDA "
            "build of torch, which brings the matching release. To run the kernels without one, "
            "install this package's `interpreter` extra, or `pip install 'triton>=3.6'`."
        )


def is_before(package: str, version: str) -> bool:
    return _release(importlib.import_module(package).__version__) < _release(version)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
