"""Stock's Triton kernel, with its known faults corrected."""

from typing import Any

import torch
from torch._inductor.codegen.triton import TritonKernel, TritonKernelOverrides
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import OpsWrapper, V, ops
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from . import faults
from .lane_overflow import guard


class _Overrides(TritonKernelOverrides):
    @staticmethod
    def masked(mask: Any, body: Any, other: Any) -> Any:
        """Stock leaves the mask to a load, even one that cannot apply it."""
        value = TritonKernelOverrides.masked(mask, body, other)
        (result,) = body.graph.output_node().args
        if result.target != "load":
            return OpsWrapper._unwrap(value)
        # Fusion may have replaced the load by its value, and a single bool is filled with True.
        is_replaced = result.args[1] in V.kernel.cse.store_cache
        is_bool = V.graph.get_dtype(result.args[1]) == torch.bool
        if (is_replaced and faults.MASKED_STORE_CACHE.is_present) or (
            is_bool and faults.MASKED_BOOL_SCALAR.is_present
        ):
            value = ops.where(mask, value, ops.constant(other, value.dtype))
        return OpsWrapper._unwrap(value)


class _WideIndices(WrapperHandler):
    def indirect_indexing(self, index: Any, *args: Any, **kwargs: Any) -> Any:
        """Stock multiplies an int32 index by its stride in 32 bits, even in a 64-bit kernel."""
        if V.kernel.get_index_dtype_as_torch_dtype() == torch.int64 and index.dtype != torch.int64:
            index = self._inner.to_dtype(index, torch.int64)
        return self._inner.indirect_indexing(index, *args, **kwargs)


class StockKernel(TritonKernel):
    """Our lowerings lead stock to kernels that it would not have made, and so to its faults."""

    overrides = _Overrides

    def __enter__(self) -> Any:
        super().__enter__()
        if faults.NARROW_INDEX_PRODUCT.is_present:
            self.exit_stack.enter_context(V.set_ops_handler(_WideIndices(V.get_ops_handler())))
        return self

    def load(self, name: str, index: Any) -> Any:
        """Stock reads at a constant index even in a branch that is not taken, such as a pad's."""
        if self._load_mask and not index.free_symbols and faults.UNMASKED_CONSTANT_LOAD.is_present:
            size = V.graph.get_buffer(name).get_layout().storage_size()
            is_below = V.graph.sizevars.statically_known_lt
            if not (is_below(-1, index) and is_below(index, size)):
                computed = ops.index_expr(index, torch.int64)  # Such an index gets the mask.
                index = ops.indirect_indexing(computed, size, check=False, wrap_neg=False)
        return super().load(name, index)

    def codegen_kernel(self, name: str | None = None) -> str:
        source: str = super().codegen_kernel(name)
        if not faults.LANE_OVERFLOW.is_present:
            return source
        call = f"guard({name or Placeholder.KERNEL_NAME})"
        return f"{source}\nfrom {guard.__module__} import guard\n{call}\n"

    def _has_constant_mask(self, tree: Any) -> bool:
        """Stock leaves a reduction of at most one element unmasked, though it may be empty."""
        if faults.UNMASKED_EMPTY_REDUCTION.is_present and free_unbacked_symbols(tree.numel):
            return False
        return bool(super()._has_constant_mask(tree))
