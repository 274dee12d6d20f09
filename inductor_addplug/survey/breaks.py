"""Dynamo's graph breaks, each once, with what the user could change."""

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest.mock import patch

from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from ..report import Finding
from . import aten
from .places import Locator, function_name, telling

# Each is for the breaks whose first line matches.
_ADVICE = {
    "sparse": aten.SPARSE,
    "dynamic shape": (
        "Its size depends on data. Work it out once, outside the compiled function, "
        "or keep the size fixed with torch.where."
    ),
    "branching|jump": "Python branches on a tensor. Use torch.where or torch.cond.",
    r"item\(|tolist|data.dependent": (
        "Python reads a tensor's value. Keep it in a tensor, or pass the number in; "
        "if a library counts rows this way, give it the count."
    ),
}
_GENERAL_ADVICE = "Move it out of the compiled function. TORCH_LOGS=graph_breaks tells more."


@dataclass
class _Break:
    cause: str
    op: str | None
    within: str  # the function in which it happened
    line: str
    modules: dict[str, None] = field(default_factory=dict)
    skipped: dict[str, None] = field(default_factory=dict)  # the functions that Dynamo gave up on

    @property
    def advice(self) -> str:
        known = (text for kind, text in _ADVICE.items() if re.search(kind, self.cause, re.I))
        return aten.ADVICE.get(self.op or "") or next(known, _GENERAL_ADVICE)

    @property
    def places(self) -> list[str]:
        """Dynamo meets a break again in each caller, and only the last time names its module."""
        inner = (
            module
            for module in self.modules
            if not any(other.startswith(f"{module}." * bool(module)) for other in self._but(module))
        )
        return [f"{module} ({self.line})" if module else self.line for module in inner]

    def _but(self, module: str) -> set[str]:
        return self.modules.keys() - {module}


class Breaks:
    def __init__(self, locator: Locator, traced: list[CodeType]) -> None:
        """Each function in which Dynamo meets a break is added to `traced`."""
        self.locator, self.traced = locator, traced
        self.found: dict[Any, _Break] = {}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        # Dynamo's own list of breaks leaves out those that make it skip a whole function.
        log_break, thread = InstructionTranslatorBase.log_graph_break, threading.get_ident()

        def noted(tracer: Any, code_options: Any, reason: str, exc: Exception) -> None:
            if threading.get_ident() == thread:  # Other threads compile other models.
                self._note(tracer.output.root_tx.f_code, reason, exc)
            log_break(tracer, code_options, reason, exc)

        with patch.object(InstructionTranslatorBase, "log_graph_break", noted):
            yield

    def _note(self, code: CodeType, reason: str, error: Exception) -> None:
        self.traced.append(code)
        stack = getattr(error, "real_stack", None) or ()
        frames = [(frame.filename, frame.lineno, frame.name) for frame in stack]
        module, line = self.locator.of_frames(frames)
        spot = frames[-1][:2] if frames else ()  # It is the same from whichever caller.
        function = (telling(frames) or [("", 0, code.co_name)])[-1][2]
        cause, op = str(error).partition("\n")[0], re.search(r"`aten\.(\w+)", str(error))
        fresh = _Break(cause, op[1] if op else None, function_name(function), line)
        found = self.found.setdefault((cause, line, *spot), fresh)
        found.modules[module] = None
        if re.search("skipping the (rest of the )?function", reason, re.I):
            found.skipped[function_name(getattr(code, "co_qualname", code.co_name))] = None

    def findings(self) -> Iterator[Finding]:
        for found in self.found.values():
            what = f"{found.cause}{f' ({found.op})' * bool(found.op)}, in {found.within}"
            if found.skipped:
                what += f"; this leaves {', '.join(found.skipped)} to eager"
            yield from (Finding(what, place, found.advice) for place in found.places)

    def left_in_aten(self) -> Iterator[Finding]:
        """Work of our kind that is in no graph, because it broke one."""
        for found in self.found.values():
            if found.op in aten.ADVICE or found.advice == aten.SPARSE:
                what = found.op or "an operator on a sparse tensor"
                yield from (Finding(what, place, found.advice) for place in found.places)
