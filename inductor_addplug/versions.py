"""The torch releases whose private Inductor interfaces this package knows."""

import re

import torch

OLDEST, NEWEST = "2.11", "2.16"


def complaint() -> str | None:
    """What is wrong with the installed torch, if anything."""
    if _release(OLDEST) <= _release(torch.__version__) <= _release(NEWEST):
        return None
    return (
        f"inductor-addplug supports torch {OLDEST} to {NEWEST}, "
        f"but torch {torch.__version__} is installed"
    )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
