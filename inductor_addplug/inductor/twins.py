"""Stand-ins for ATen operators. Only nodes that we retarget reach our lowerings."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from torch._inductor import lowering
from torch._inductor.fx_passes import reinplace
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

Lowered = Callable[[Any], Any]  # from an argument of the node to its IR
Lowering = Callable[[Lowered], Any]


def retarget(node: Node, lower: Lowering, lower_in_place: Lowering | None = None) -> None:
    """`lower_in_place` is used if Inductor proves that the first argument may be overwritten."""
    node.meta["addplug"] = tree_leaves((node.args, node.kwargs)), (lower, lower_in_place)
    node.target = _twin(node.target, "either" if lower_in_place else "functional")


@functools.cache
def _twin(op: Any, kind: Literal["functional", "either", "in_place"]) -> Callable[..., Any]:
    def twin(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def lower(*args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        claimed, builders = node.meta["addplug"]
        # By position, because later passes may have replaced the nodes that we saw.
        pairs = zip(claimed, tree_leaves((args, kwargs)), strict=True)
        values = {argument: value for argument, value in pairs if isinstance(argument, Node)}
        # Inductor's rules for half precision ask which device the code is for.
        with V.graph.set_current_device(tree_leaves(node.meta["val"])[0].device):
            return builders[kind == "in_place"](lambda arg: map_arg(arg, values.__getitem__))

    twin.__name__ = twin.__qualname__ = op.__name__.split(".")[0]
    lowering.lowerings[twin] = lower
    if kind == "either":
        reinplace.inplaceable_ops[twin] = reinplace.InplaceableOp(_twin(op, "in_place"), 0)
    return twin
