"""Whose code a file holds: the user's, a library's, or a generator's."""

import functools
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

_FRAMEWORK = Path(torch.__file__).parent, Path(__file__).parents[1]
_DEMO = Path(__file__).parents[1] / "__main__.py"  # Its model stands for a user's.
_FX_CODE = re.compile(r"<eval_with_key>|fx_\w+\.py$|<frozen ")
_RANDOM_ENDING = re.compile(r"[a-z0-9_]{8}\.py$")  # `tempfile` ends its names like this.


def is_generated(file: str) -> bool:
    path = Path(file)
    if _FX_CODE.match(file):
        return True
    if path.parent != Path(tempfile.gettempdir()) or not _RANDOM_ENDING.search(path.name):
        return False
    # A user's script may lie there too, but it is run or imported under its own name.
    modules = (sys.modules.get(name) for name in ("__main__", path.stem))
    return all(getattr(module, "__file__", None) != file for module in modules)


def is_framework(file: str) -> bool:
    """Whether it is torch's, Python's or ours. Such a line says nothing about a model."""
    path = Path(file)
    # The libraries may be installed inside Python's own folder.
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and not is_library(file)
    return is_pythons or (any(map(path.is_relative_to, _FRAMEWORK)) and path != _DEMO)


def is_library(file: str) -> bool:
    return any(map(_holds_libraries, Path(file).parents))


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    if folder.name in ("site-packages", "dist-packages"):
        return True
    # `pip install --target` makes such a folder under any name.
    return str(folder) in sys.path[1:] and any(folder.glob("*.dist-info"))
