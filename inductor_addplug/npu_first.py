"""`ADDPLUG=1` for a script that imports torch_npu before torch, which turns torch's autoload off.

`npu_first.pth` calls `install` as Python starts, and only if the variable is set.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .autoload import autoload


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch_npu" or "torch" in sys.modules:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_then_plug_in(module: ModuleType) -> None:
                load(module)
                autoload()

            spec.loader.exec_module = load_then_plug_in
        return spec


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
