"""A site's family and sizes, kept on its node. Nodes that are made in its place inherit them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from .. import lowerings
from ..sites.scan import ScanSite
from ..sites.scatter import ScatterSite

_KEY = "addplug_survey"

Sizes = dict[str, int | None]


@dataclass(frozen=True, eq=False)
class Mark:
    family: str
    sizes: Sizes
    inherited: "Mark | None"  # the mark that the node had before


def mark(node: Node, family: str) -> Mark:
    form = lowerings.form_of(node)
    node.meta[_KEY] = Mark(family, _sizes(node, form and form.read(node)), node.meta.get(_KEY))
    return node.meta[_KEY]


def marks_of(node: Node) -> Iterator[Mark]:
    """Its own mark, and then those of the nodes that it stands for."""
    found = node.meta.get(_KEY)
    while found:
        yield found
        found = found.inherited


def _sizes(node: Node, site: Any) -> Sizes:
    if isinstance(site, ScatterSite):
        return {
            "entries": _count(site.iteration_shape[axis] for axis in site.entry_axes),
            "rows": _count(site.shape[axis] for axis in site.rows),
            "columns": _count(site.shape[axis] for axis in site.columns),
        }
    if isinstance(site, ScanSite):
        lanes = list(site.shape or (1,))
        return {"steps": _count([lanes.pop(site.axis)]), "lanes": _count(lanes)}
    return {"inputs": _largest(node.all_input_nodes), "outputs": _largest([node])}


def _largest(nodes: Iterable[Node]) -> int | None:
    leaves = tree_leaves([node.meta.get("val") for node in nodes])
    counts = [_count(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return None if None in counts else max(filter(None, counts), default=0)


def _count(sizes: Iterable[Any]) -> int | None:
    """At this compilation. A size that depends on data has no value yet."""
    hints = [size if isinstance(size, int) else size.node.hint for size in sizes]
    return None if None in hints else int(math.prod(hints))
