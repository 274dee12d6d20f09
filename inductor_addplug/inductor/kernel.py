"""Inlining: Inductor's pointwise bodies, evaluated at the coordinates of a template's tiles.

A coordinate is a two-dimensional Triton tensor and the mask that guards it. It enters a body as
a `tmpN` symbol, as a gathered index would, so each load carries just the masks of the
coordinates that it depends on and keeps their shape.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.codegen.simd import constant_repr
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton_utils import should_unwrap_unspec_arg
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.utils import (
    IndentedBuffer,
    sympy_index_symbol,
    triton_type,
    upcast_compute_type,
)
from torch._inductor.virtualized import OpsWrapper, V
from torch.utils._ordered_set import OrderedSet
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ..workarounds.stock_kernel import StockKernel
from .launch import Eviction, Function, Launch


class _IndexValues(WrapperHandler):
    """Turns index expressions into values without the range trees that stock relies on."""

    def index_expr(self, index: sympy.Expr, dtype: torch.dtype) -> Any:
        return V.kernel.index_value(sympy.sympify(index), dtype)

    value_expr = index_expr


class InliningKernel(StockKernel):
    def __init__(self, nodes: Sequence[Any], index_type: torch.dtype, launch: Launch) -> None:
        self.index_type, self.launch = index_type, launch
        self.reach: dict[sympy.Symbol, ValueRanges] = {}
        self.tile_rank = 2
        self.store_tile: tuple[Sequence[sympy.Symbol], Any] = (), None  # coordinates, mask
        self.last_mask: str | None = None  # of the last coordinate
        one = sympy.S.One
        super().__init__({"x": one, "r0_": one}, features=SIMDKernelFeatures(list(nodes), one))

    def codegen_range_tree(self) -> None:
        """The template lays out its own tiles."""

    def get_index_dtype_as_torch_dtype(self) -> torch.dtype:
        return self.index_type

    def triton_tensor_ndim(self) -> int:
        return self.tile_rank

    @contextlib.contextmanager
    def snippet(self, stores: IndentedBuffer | None = None) -> Iterator[IndentedBuffer]:
        """Collect the lines of one inlining; no value is shared with any other."""
        lines = IndentedBuffer()
        with self.swap_buffers(lines, lines, stores), V.set_ops_handler(_IndexValues(V.ops)):
            yield lines

    def variable(self, text: Any, dtype: torch.dtype, masks: Any = ()) -> Any:
        # Shapes are left to Triton's broadcasting; the tracked one is a placeholder.
        variable = self.cse.generate(self.compute, text, dtype=dtype, shape=())
        variable.mask_vars = OrderedSet(masks)
        return variable

    def coordinate(self, name: str, mask: str | None, extent: Any = None) -> sympy.Symbol:
        variable = self.variable(f"{name}.to(INDEX)", self.index_type, [mask] if mask else [])
        symbol, self.last_mask = sympy_index_symbol(str(variable)), mask
        is_fixed = extent is not None and sympy.sympify(extent).is_number
        self.reach[symbol] = ValueRanges(
            0, extent if is_fixed else torch.iinfo(self.index_type).max
        )
        return symbol

    def helper(self, name: str, function: Function) -> str:
        parameters = [self.cse.newvar(dtype=dtype, shape=()) for dtype in function.dtypes]
        self.tile_rank = 0  # scans and reductions call their helpers on scalars
        with self.snippet() as lines:
            result = function.compute(*map(OpsWrapper._wrap, parameters))
            values = ", ".join(str(OpsWrapper._unwrap(value)) for value in tree_leaves(result))
            lines.writeline(f"return {values}{',' if isinstance(result, tuple) else ''}")
        self.tile_rank = 2
        code = IndentedBuffer()
        code.writelines(["@triton.jit", f"def {name}({', '.join(map(str, parameters))}):"])
        with code.indent():
            code.splice(lines)
        return code.getvalue()

    def index_value(self, index: sympy.Expr, dtype: torch.dtype) -> Any:
        compute_type = upcast_compute_type(dtype)
        if dtype == torch.int64 and self._may_overflow(index):
            operands = (self.index_value(operand, dtype) for operand in index.args)
            text = (" + " if index.is_Add else " * ").join(map(str, operands))
        elif self._variables(index):
            text = f"({self.index_to_str(index)}).to({triton_type(compute_type)})"
        else:
            shape = [1] * self.tile_rank
            text = f"tl.full({shape}, {self.index_to_str(index)}, {triton_type(compute_type)})"
        return self.variable(text, compute_type, self._masks(index, within_branch=False))

    def address(self, pointer: str, index: sympy.Expr) -> str:
        offset = self.index_to_str(index)
        if self._variables(V.graph.sizevars.simplify(index)):
            return f"{pointer} + ({offset})"
        return f"{pointer} + tl.full([1, 1], {offset}, INDEX)"

    def load(self, name: str, index: sympy.Expr) -> Any:
        if name in self.cse.store_cache:
            return self.cse.store_cache[name]

        dtype = upcast_compute_type(V.graph.get_dtype(name))
        if should_unwrap_unspec_arg(name):  # a 0-d CPU tensor, passed by value
            text = f"tl.full([1, 1], {self.args.input(name)}, {triton_type(dtype)})"
            return self.variable(text, dtype)

        masks, fill = self._masks(index), constant_repr(self._load_other or 0)
        guard = f", {conjunction(masks)}, other={fill}" if masks else ""
        policy = _policy(self.launch.load_eviction(name))
        text = f"tl.load({self.address(self.args.input(name), index)}{guard}{policy})"
        if dtype != V.graph.get_dtype(name) or dtype == torch.bool:
            text += f".to({triton_type(dtype)})"
        return self.variable(text, dtype, masks)

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        assert mode is None, "stores that scatter are never fused into a template"
        address = self.address(self.args.output(name), index)
        # An axis of extent one drops out of the index, but the address must span the tile.
        used = V.graph.sizevars.simplify(index).free_symbols
        coordinates, mask = self.store_tile
        address += "".join(f" + 0 * {at}" for at in coordinates if at not in used)
        policy = _policy(self.launch.store_eviction)
        self.stores.writeline(f"tl.store({address}, {value}, {mask}{policy})")

    def reduction(self, dtype: torch.dtype, _: torch.dtype, kind: str, value: Any) -> Any:
        """A sum along the last coordinate, of which the tile must hold all."""
        assert kind == "sum" and self.last_mask
        text = f"tl.sum(tl.where({self.last_mask}, {value}, 0), 1, keep_dims=True)"
        return self.variable(text, dtype)

    def check_bounds(self, index: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        if lower or upper:
            line = self.indirect_assert(
                str(self.index_value(index, torch.int64)),
                "0" if lower else None,
                self.index_to_str(size) if upper else None,
                conjunction(self._masks(index)),
            )
            self.cse.generate(self.compute, line, assignment=False, dtype=torch.bool)

    def _may_overflow(self, index: sympy.Expr) -> bool:
        """A value, unlike an address, can leave the range of 32-bit coordinates."""
        if not (index.is_Add or index.is_Mul) or not index.is_integer:
            return False
        if not index.free_symbols <= self.reach.keys():
            return True
        bounds = bound_sympy(index.expand(identity=True), self.reach)
        return bool(bounds.lower < -(2**31) or bounds.upper >= 2**31)

    def _variables(self, index: sympy.Expr) -> list[Any]:
        symbols = (symbol for symbol in index.free_symbols if symbol_is_type(symbol, SymT.TMP))
        return [self.cse.varname_map[symbol.name] for symbol in symbols]

    def _masks(self, index: sympy.Expr, within_branch: bool = True) -> list[Any]:
        masks = [mask for variable in self._variables(index) for mask in variable.mask_vars]
        return [*masks, self._load_mask] if within_branch and self._load_mask else masks


def _policy(eviction: Eviction | None) -> str:
    return f", eviction_policy={eviction!r}" if eviction else ""


def conjunction(masks: Any) -> str | None:
    return " & ".join(sorted({str(mask) for mask in masks if mask})) or None
