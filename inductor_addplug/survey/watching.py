"""One run of `explain`: what the hooks show it, and the report that it makes of that."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from .. import lowerings
from ..graph.nodes import in_backward
from ..report import Finding, Report, Site
from ..report.recording import listening
from ..sites.add import is_add
from . import aten, launches
from .breaks import Breaks
from .marks import Mark, mark, marks_of
from .places import Locator


class Survey:
    def __init__(self, fn: Any, entry: FrameType) -> None:
        self.locator = Locator(fn, entry)
        self.traced: list[CodeType] = []  # the functions that Dynamo has begun to compile
        self.breaks = Breaks(self.locator, self.traced)
        self.decided: list[tuple[Node, Site]] = []
        self.owners: dict[Mark, int] = {}  # positions in `decided`
        self.schedules: list[tuple[Any, Graph]] = []
        self.ascend_kernels: list[launches.Kernel] = []
        self.left_in_aten: list[Finding] = []

    def note(self, node: Node, site: Site) -> None:
        place = str(self.locator.of_node(node))
        # On the NPU, a site that we spell out in other operators is gone when it is declined.
        ours = site.template is not None or node._erased
        site = replace(site, family="add", place=place, backward=in_backward(node), ours=ours)
        if not is_add(node):
            # A node that no table lists was taken because of a scatter beside it.
            own = next(marks_of(node), None) or mark(node, "scatter")
            site = replace(site, family=own.family, sizes=own.sizes)
            for inherited in marks_of(node):
                self.owners.setdefault(inherited, len(self.decided))
        self.decided.append((node, site))

    def report(self) -> Report:
        kernels = list(self.ascend_kernels)
        ours = {node for node, site in self.decided if site.ours}
        for scheduler, graph in self.schedules:
            kernels += launches.scheduled_kernels(scheduler, graph)
            ours.update(filter(is_add, launches.held_by_launches(scheduler)))
        counts = launches.count_launches(kernels, self.owners)
        sites = [
            replace(site, ours=node in ours, launches=None if site.family == "add" else counts[at])
            for at, (node, site) in enumerate(self.decided)
        ]
        left_in_aten = *self.left_in_aten, *self.breaks.left_in_aten()
        return Report(sites, left_in_aten, tuple(self.breaks.findings()))


_survey: ContextVar[Survey | None] = ContextVar("addplug_survey", default=None)


@contextlib.contextmanager
def surveying(fn: Any, entry: FrameType) -> Iterator[Survey]:
    """`entry` is the frame that the user called, and that calls `fn`."""
    survey = Survey(fn, entry)
    token = _survey.set(survey)
    try:
        with listening(survey.note), survey.breaks.watched():
            yield survey
    finally:
        _survey.reset(token)


def see_sites(nodes: Iterable[Node]) -> None:
    """It must see a site before its node is rewritten or retargeted."""
    for node in nodes if _survey.get() else ():
        if (family := lowerings.family_of(node)) and family != "add":
            mark(node, family)


def see_ascend_calls(graph: Graph) -> None:
    if survey := _survey.get():
        survey.ascend_kernels += launches.ascend_kernels(graph)


def see_schedule(nodes: Sequence[Any]) -> None:
    if not nodes or not (survey := _survey.get()):
        return
    graph = V.graph.orig_gm.graph
    survey.schedules.append((nodes[0].scheduler, graph))  # Its kernels are final only later.
    for operation in (node.node for node in nodes if node.is_extern()):
        name = getattr(getattr(operation, "op_overload", None), "__name__", "").split(".")[0]
        if name in aten.ADVICE and (maker := launches.maker_of(operation, graph)):
            place = str(survey.locator.of_node(maker))
            survey.left_in_aten.append(Finding(name, place, aten.ADVICE[name]))
