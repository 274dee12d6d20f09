"""Our passes, as Inductor config entries that run after the user's own and key the caches."""

from collections.abc import Callable, Mapping
from typing import Any

from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from .scheduling import Framer, install_scheduling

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
    before_patterns: Callable[[Graph], None],
    after_patterns: Callable[[Graph], None],
    frame: Framer,
) -> dict[str, Any]:
    """Config patches that add our passes. With no `key`, the graph caches are bypassed."""
    names = ("post_grad_custom_pre_pass", "post_grad_custom_post_pass", "_pre_fusion_custom_pass")
    pre, post, fusion = (_users_passes(patches.get(name, getattr(config, name))) for name in names)
    keys = tuple(tuple(map(_key_of, passes)) for passes in (pre, post, fusion))
    whole_key = (key, keys) if key and all(map(all, keys)) else None
    chained = (
        _GraphPasses([*pre, before_patterns], whole_key),
        _GraphPasses([*post, after_patterns], whole_key),
        _SchedulerPasses(fusion, frame, whole_key),
    )
    return dict(zip(names, chained, strict=True))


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
