"""Which of a graph's edge softmaxes run in one pass."""

from collections.abc import Sequence
from dataclasses import replace

from ..hardware.targets import Gpu
from ..passes.softmax import EdgeSoftmax, find_softmaxes
from ..settings import Settings
from ..sites.scatter import ScatterSite, by_destinations
from .plan import repays_one_pass
from .problem import problem_of


def choose_softmaxes(
    sites: Sequence[ScatterSite], gpu: Gpu, settings: Settings
) -> tuple[list[ScatterSite], list[EdgeSoftmax]]:
    """The sites, of which those in a chosen softmax now insist on an ordering, and the choice."""
    sharing = {site.node: group for group in by_destinations(sites) for site in group}
    chosen = [
        softmax
        for softmax in find_softmaxes(sites, settings)
        if repays_one_pass(
            list(map(problem_of, softmax.sites)),
            list(map(problem_of, sharing[softmax.top.node])),
            gpu,
            settings,
        )
    ]
    members = {node for softmax in chosen for node in softmax.nodes}
    return [replace(site, in_softmax=site.node in members) for site in sites], chosen
