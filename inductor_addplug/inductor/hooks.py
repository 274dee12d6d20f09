"""Our passes, as Inductor config entries that run after the user's own and key the caches."""

from collections.abc import Callable, Mapping
from typing import Any

from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from .scheduling import Framer, install_scheduling

_BEFORE_FUSION = "_pre_fusion_custom_pass"
_SchedulerPassBase: Any = getattr(custom_graph_pass, "CustomSchedulerPass", CustomGraphPass)


class _GraphPasses(CustomGraphPass):
    def __init__(self, passes: list[Any], key: Any) -> None:
        self.passes, self.key = passes, key

    def __call__(self, graph: Graph) -> None:
        for run in self.passes:
            run(graph)

    def uuid(self) -> Any:
        return self.key


class _SchedulerPasses(_SchedulerPassBase):
    def __init__(self, passes: list[Any], frame: Framer, key: Any) -> None:
        self.passes, self.frame, self.key = passes, frame, key

    def __call__(self, nodes: list[Any]) -> list[Any]:
        for run in self.passes:
            nodes = run(nodes)
        install_scheduling(nodes, self.frame)
        return nodes

    def uuid(self) -> Any:
        return self.key


def chain_passes(
    patches: Mapping[str, Any],
    key: str | None,
    *,
    before_partition: Callable[[Graph], None],
    before_patterns: Callable[[Graph], None],
    after_patterns: Callable[[Graph], None],
    frame: Framer,
) -> dict[str, Any]:
    """Config patches that add our passes. With no `key`, the graph caches are bypassed."""
    graph_passes = {
        "joint_custom_post_pass": before_partition,
        "post_grad_custom_pre_pass": before_patterns,
        "post_grad_custom_post_pass": after_patterns,
    }
    users = {
        name: _users_passes(patches.get(name, getattr(config, name)))
        for name in (*graph_passes, _BEFORE_FUSION)
    }
    keys = tuple(tuple(map(_key_of, passes)) for passes in users.values())
    whole_key = (key, keys) if key and all(map(all, keys)) else None
    return {
        **{
            name: _GraphPasses([*users[name], ours], whole_key)
            for name, ours in graph_passes.items()
        },
        _BEFORE_FUSION: _SchedulerPasses(users[_BEFORE_FUSION], frame, whole_key),
    }


def _users_passes(entry: Any) -> list[Any]:
    # A compilation nested in one of ours finds our passes already in the config.
    if isinstance(entry, _GraphPasses):
        return entry.passes[:-1]
    if isinstance(entry, _SchedulerPasses):
        return entry.passes
    if entry is None:
        return []
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def _key_of(users_pass: Any) -> Any:
    return users_pass.uuid() if hasattr(users_pass, "uuid") else None
