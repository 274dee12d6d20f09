"""Each decision goes to the log, and to whoever collects a report."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

from torch.fx import Node

from .printing import printable
from .records import Report, Site

log = logging.getLogger("inductor_addplug")

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_NOT_WORK = {"getitem", "sym_size", "view", "reshape", "expand", "unsqueeze", "squeeze", "select"}

Listener = Callable[[Node, Site], None]

_listener: ContextVar[Listener | None] = ContextVar("addplug_listener", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def collecting() -> Iterator[Report]:
    """The bare decisions, without what `explain` adds to them."""
    report = Report()
    with listening(lambda _, site: report.sites.append(site)):
        yield report


def is_watched() -> bool:
    return _listener.get() is not None or _is_logged()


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
        log.info("%s at %s: %s (%s)", site.op, printable(site.source), outcome, reason)
    if listener := _listener.get():
        listener(node, site)


def op_name(node: Node) -> str:
    """The operator as the user or autograd called it, before decomposition."""
    op = node.meta.get("original_aten") or node.target
    return getattr(op, "__name__", str(op)).split(".")[0]


def traced_frames(node: Node) -> list[tuple[str, int, str]]:
    """The file, line and function of each call that led to the node, the outermost first."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [(file, int(line), function) for file, line, function in frames]


def _source(node: Node) -> str:
    """The innermost line outside installed libraries, or failing that the innermost line."""
    frames = traced_frames(node)
    own = [frame for frame in frames if not re.search(r"(site|dist)-packages", frame[0])]
    return "{}:{}".format(*(own or frames)[-1]) if frames else "autograd"
