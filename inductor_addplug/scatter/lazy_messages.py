"""Messages that are computed from gathered tables in each pass that needs them, and never stored.

Stock stores a value that several nodes read, or that takes many steps. For a value of each entry
and column, that costs more than gathering a few tables again.
"""

import functools
from collections.abc import Collection, Iterable
from typing import Any

from torch._inductor import ir, lowering
from torch.fx import Node

from ..graph.laziness import fused_operands, is_expanding, table_gathers
from ..graph.nodes import fuses, is_view, reached
from ..hardware.targets import Gpu
from ..inductor.retarget import Lowered, obstacle, retarget


def lazy_messages(passes: Collection[Node], gpu: Gpu) -> list[Node]:
    def is_cheaper_lazy(node: Node) -> bool:
        gathers = table_gathers(node)
        fused = reached([node], lambda source: filter(fuses, source.users))
        readers = {user for source in fused for user in source.users if not fuses(user)}
        again = (len(readers) - 1) * len(gathers) * gpu.costs.gathered_byte
        is_cheaper = again <= (1 + len(readers)) * gpu.costs.byte
        is_ours = readers.issubset(passes) and not obstacle(node)
        return bool(gathers) and all(map(is_expanding, gathers)) and is_ours and is_cheaper

    computed = (node for node in fused_operands(passes) if fuses(node) and not is_view(node))
    return [
        node for node in computed if node.target in lowering.lowerings and is_cheaper_lazy(node)
    ]


def keep_lazy(nodes: Iterable[Node]) -> None:
    for node in nodes:
        retarget(node, functools.partial(_lower, node.target, node.args, node.kwargs))


class _LazyBox(ir.StorageBox):
    """It is still stored where that is needed, or where its code grows very long."""

    def should_realize_on_reuse(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def has_exceeded_max_reads(self) -> bool:
        return False


def _lower(op: Any, args: Any, kwargs: Any, lowered: Lowered) -> Any:
    result = lowering.lowerings[op](*lowered(args), **lowered(kwargs))
    is_lazy = isinstance(result.data, ir.StorageBox) and isinstance(result.data.data, ir.Pointwise)
    return ir.TensorBox(_LazyBox(result.data.data)) if is_lazy else result
