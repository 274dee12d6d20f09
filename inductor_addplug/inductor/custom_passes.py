"""Our passes, as Inductor config entries that run after the user's own and key the caches."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from ..graph.nodes import context_of
from ..workarounds.returned_views import outputs_that_view_inputs

_GRAPH_HOOKS = "joint_custom_post_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass"
_BEFORE_FUSION = "_pre_fusion_custom_pass"
_SchedulerPassBase: Any = getattr(custom_graph_pass, "CustomSchedulerPass", CustomGraphPass)


class _CacheKey:
    """All that our decisions read beside the graph's code, which stock hashes itself."""

    def __init__(self, facts: Any) -> None:
        self.facts, self.marks = facts, hashlib.sha256().hexdigest()

    def add_marks(self, graph: Graph) -> None:
        """Graphs with the same code can differ in their marks.

        For example `index_add` decomposes to `index_put`, and only its mark says that a negative
        index is an error. Stock hashes the forward and the backward after the joint pass.
        """
        marks = [(str(node.meta.get("original_aten")), context_of(node)) for node in graph.nodes]
        self.marks = hashlib.sha256(repr((self.marks, marks)).encode()).hexdigest()

    def uuid(self) -> Any:
        return self.facts and (self.facts, self.marks, repr(outputs_that_view_inputs()))


class _GraphPasses(CustomGraphPass):
    def __init__(self, users: list[Any], ours: list[Any], key: _CacheKey) -> None:
        self.users, self.ours, self.key = users, ours, key

    def __call__(self, graph: Graph) -> None:
        for run in (*self.users, *self.ours):
            run(graph)

    def uuid(self) -> Any:
        return self.key.uuid()


class _SchedulerPasses(_SchedulerPassBase):
    def __init__(self, users: list[Any], ours: Callable[[list[Any]], None], key: _CacheKey) -> None:
        self.users, self.ours, self.key = users, ours, key

    def __call__(self, nodes: list[Any]) -> list[Any]:
        for run in self.users:
            nodes = run(nodes)
        self.ours(nodes)
        return nodes

    def uuid(self) -> Any:
        return self.key.uuid()


def chain_passes(
    patches: Mapping[str, Any],
    key: str | None,
    *,
    before_partition: Callable[[Graph], None],
    before_patterns: Callable[[Graph], None],
    after_patterns: Callable[[Graph], None],
    before_fusion: Callable[[list[Any]], None],
) -> dict[str, Any]:
    """Config patches that add our passes. With no `key`, the graph caches are bypassed."""
    users = {
        name: _users_passes(patches.get(name, getattr(config, name)))
        for name in (*_GRAPH_HOOKS, _BEFORE_FUSION)
    }
    keys = tuple(tuple(map(_key_of, passes)) for passes in users.values())
    cache_key = _CacheKey((key, keys) if key and all(map(all, keys)) else None)
    ours = [before_partition, cache_key.add_marks], [before_patterns], [after_patterns]
    return {
        **{
            name: _GraphPasses(users[name], passes, cache_key)
            for name, passes in zip(_GRAPH_HOOKS, ours, strict=True)
        },
        _BEFORE_FUSION: _SchedulerPasses(users[_BEFORE_FUSION], before_fusion, cache_key),
    }


def _users_passes(entry: Any) -> list[Any]:
    # A compilation nested in one of ours finds our passes already in the config.
    if isinstance(entry, _GraphPasses | _SchedulerPasses):
        return entry.users
    if entry is None:
        return []
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def _key_of(users_pass: Any) -> Any:
    return users_pass.uuid() if hasattr(users_pass, "uuid") else None
