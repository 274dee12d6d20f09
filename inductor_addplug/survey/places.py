"""Where in the user's model something happened: a module's path, and a line."""

import itertools
import os
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch._dynamo import OptimizedModule
from torch.fx import Node

from ..report.recording import traced_frames
from .files import is_framework, is_generated, is_library

Frame = tuple[str, int, str]  # a file, a line and a function


class Place(NamedTuple):
    module: str
    line: str

    def __str__(self) -> str:
        return f"{self.module} ({self.line})" if self.module else self.line


class Locator:
    """Dynamo knows only the function that it traces, which after a graph break may lie deep in a
    library. The rest of the way is on Python's own stack, so ask while that function compiles.
    """

    def __init__(self, fn: Any, entry: FrameType) -> None:
        """`entry` is the frame of ours that calls `fn`, and that the user called."""
        self.entry, self.paths = entry, dict[str, str]()
        self.named: list[nn.Module] = []  # They are kept, so that no other takes their `id`.
        if isinstance(root := getattr(fn, "__self__", fn), nn.Module):
            self._name(root._orig_mod if isinstance(root, OptimizedModule) else root, "")

    def of_node(self, node: Node) -> Place:
        modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        place = self.of_frames(traced_frames(node))
        if not modules:
            return place
        key, (expression, _) = list(modules.items())[-1]
        path = self.paths.get(key.partition("@")[0])
        return place._replace(module=_dotted(expression) if path is None else path)

    def of_frames(self, traced: Sequence[Frame]) -> Place:
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        callers = list(itertools.takewhile(lambda frame: frame is not self.entry, stack))[::-1]
        module = ""
        for caller in callers:
            owner = caller.f_locals.get("self") if caller.f_code.co_name == "_call_impl" else None
            if isinstance(owner, nn.Module) and not isinstance(owner, OptimizedModule):
                self._name(owner, type(owner).__name__)
                module = self.paths[str(id(owner))]
        frames = telling([*map(_frame, callers), *traced])
        own = [frame for frame in frames if not is_library(frame[0])]
        return Place(
            module, _line((own or frames or [_frame(self.entry.f_back or self.entry)])[-1])
        )

    def _name(self, root: nn.Module, prefix: str) -> None:
        if str(id(root)) not in self.paths:
            self.named.append(root)
            for path, module in root.named_modules(prefix=prefix):
                self.paths.setdefault(str(id(module)), path)


def telling(frames: Sequence[Frame]) -> list[Frame]:
    """The frames that a user could look up."""
    return [frame for frame in frames if not (is_generated(frame[0]) or is_framework(frame[0]))]


def function_name(name: str) -> str:
    """Dynamo renames the rest of a function after a graph break."""
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", name)


def _frame(live: FrameType) -> Frame:
    return live.f_code.co_filename, live.f_lineno, live.f_code.co_name


def _line(frame: Frame) -> str:
    file, line, function = frame
    if not os.path.isfile(file):  # A notebook's cell, or a prompt, has only a made-up name.
        return f"line {line} in {function_name(function)}"
    return f"{'/'.join(Path(file).parts[-2:])}:{line}"


def _dotted(expression: str) -> str:
    """From Dynamo's `L['net']._modules['layers'][0]` to `net.layers.0`."""
    path = re.sub(r"^[LG](?=\[)|\._modules", "", expression)
    return re.sub(r"\['?(.*?)'?\]", r".\1", path).lstrip(".")
