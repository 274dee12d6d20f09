"""The decision taken at each site: logged, and collected for `explain`."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch.fx import Node

log = logging.getLogger("inductor_addplug")

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_NOT_WORK = {"getitem", "sym_size", "view", "reshape", "expand", "unsqueeze", "squeeze", "select"}


@dataclass(frozen=True)
class Refusal:
    reason: str  # after a semicolon, what the user could change, if anything

    @classmethod
    def disabled(cls, family: str) -> "Refusal":
        return cls(f"the {family} family is disabled; see ADDPLUG_DISABLE and addplug.disable")


@dataclass(frozen=True)
class Site:
    op: str
    source: str
    template: str | None
    reason: str
    fused: tuple[str, ...] = ()


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.sites:
            return "No add, scatter or scan was compiled."
        groups: dict[tuple[str, str, str | None, str], list[Site]] = defaultdict(list)
        for site in sorted(self.sites, key=lambda site: site.template is None):
            groups[site.op, site.source, site.template, site.reason].append(site)
        reasons = list(dict.fromkeys(reason for *_, reason in groups))
        table = [("op", "count", "source", "template", "why", "fused")]
        for (op, source, template, reason), sites in groups.items():
            fused = ", ".join(sorted({name for site in sites for name in site.fused})) or "-"
            note, place = f"[{reasons.index(reason) + 1}]", _printable(_shortened(source))
            table.append((op, str(len(sites)), place, template or "stock", note, fused))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        notes = [f"[{number}] {reason}" for number, reason in enumerate(reasons, 1)]
        return "\n".join([*rows, "", *notes])

    __repr__ = __str__


_collector: ContextVar[Report | None] = ContextVar("addplug_report", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[Report]:
    report = Report()
    token = _collector.set(report)
    try:
        yield report
    finally:
        _collector.reset(token)


def is_watched() -> bool:
    return _collector.get() is not None or _is_logged()


def _is_logged() -> bool:
    # The logger's own level, so that a verbose root logger does not turn the caches off.
    return logging.NOTSET < log.level <= logging.INFO


def record(node: Node, template: str | None, reason: str, neighbours: Iterable[Node] = ()) -> None:
    fused = {
        op_name(other) for other in neighbours if other.op == "call_function" and other != node
    }
    site = Site(op_name(node), _source(node), template, reason, tuple(sorted(fused - _NOT_WORK)))
    if _is_logged():
        outcome = f"{template}, with {', '.join(site.fused) or 'nothing'}" if template else "stock"
        log.info("%s at %s: %s (%s)", site.op, _printable(site.source), outcome, reason)
    if (report := _collector.get()) is not None:
        report.sites.append(site)


def op_name(node: Node) -> str:
    """The operator as the user or autograd called it, before decomposition."""
    op = node.meta.get("original_aten") or node.target
    return getattr(op, "__name__", str(op)).split(".")[0]


def _source(node: Node) -> str:
    """The innermost line outside installed libraries, or failing that the innermost line."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not re.search(r"(site|dist)-packages", frame[0])]
    return ":".join((own or frames)[-1]) if frames else "autograd"


def _shortened(source: str) -> str:
    """The file and the folder that holds it."""
    return "/".join(source.split("/")[-2:])


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
