"""What a scatter asks of the L2 cache: to keep what it reads again, and to drop all else first."""

from collections.abc import Callable

from torch._inductor.virtualized import V

from ..inductor.launch import Eviction, Producer
from ..inductor.rendering import memory_accesses
from ..inductor.sizes import product, size_hint
from .operands import Target


def load_evictions(target: Target, messages: Producer) -> Callable[[str], Eviction | None]:
    """Where buffers compete for the cache, tables are kept and streams are dropped."""
    evictions: dict[str, Eviction] = {}
    cached_bytes = target.gpu.cached_bytes
    rows = [target.row_producer()] if target.site.indices else []  # Given ranges need no index.
    for producer in (*rows, messages):
        for name, index, _ in memory_accesses(producer.body):
            elements = size_hint(V.graph.get_numel(name))
            size = elements * V.graph.get_dtype(name).itemsize
            is_gathered = index.has(*producer.body.indirect_vars)
            is_reread = size_hint(product(producer.extents)) >= 2 * elements
            if is_gathered and is_reread and size > cached_bytes:
                evictions[name] = "evict_last"
            elif not is_gathered and not is_reread and size > cached_bytes // 2:
                evictions.setdefault(name, "evict_first")
    return evictions.get


def store_eviction(target: Target) -> Eviction | None:
    """A result that fits the cache should be there for the next kernel."""
    size = size_hint(product(target.shape)) * target.dtype.itemsize
    return "evict_first" if size > target.gpu.cached_bytes else None
