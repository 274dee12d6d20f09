"""Pointwise operators as Triton text, in what Triton-Ascend and upstream Triton have in common."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..graph.nodes import DTYPES, arguments, value
from .spec import Operand, Stage

CHIP_DTYPES = tuple(dtype for dtype in DTYPES if dtype != torch.float64)

# Each formula comes with the tiles of scratch that the compiler may need for it.
_ARITHMETIC = {
    "add": ("{0} + {1}", 1),
    "sub": ("{0} - {1}", 1),
    "mul": ("{0} * {1}", 1),
    "neg": ("{0} * -1", 1),
    "abs": ("tl.abs({0})", 2),
    "fma": ("{0} * {1} + {2}", 2),
    "maximum": ("tl.maximum({0}, {1}, tl.PropagateNan.ALL)", 1),
    "minimum": ("tl.minimum({0}, {1}, tl.PropagateNan.ALL)", 1),
}
_OF_FLOATS = {
    "div": ("{0} / {1}", 1),
    "reciprocal": ("1 / {0}", 2),
    "sqrt": ("tl.sqrt({0})", 1),
    "rsqrt": ("tl.rsqrt({0})", 2),
    "exp": ("tl.exp({0})", 1),
    "log": ("tl.log({0})", 1),
    "erf": ("tl.erf({0})", 4),
    "sin": ("tl.sin({0})", 6),
    "cos": ("tl.cos({0})", 6),
    "sigmoid": ("1 / (1 + tl.exp(-{0}))", 2),
    "silu": ("{0} / (1 + tl.exp(-{0}))", 2),
    "gelu": ("0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))", 5),
    "gelu_tanh": (
        "{0} / (1 + tl.exp({0} * (-1.5957691216057308 - 0.0713548162726 * {0} * {0})))",
        3,
    ),
    # These are in `templates/npu/_functions.jinja`.
    "tanh": ("tanh({0})", 6),
    "expm1": ("expm1({0})", 5),
    "log1p": ("log1p({0})", 5),
    "logaddexp": ("logaddexp({0}, {1})", 8),
}
_OF_BITS = {
    "bitwise_and": ("{0} & {1}", 1),
    "bitwise_or": ("{0} | {1}", 1),
    "bitwise_not": ("~{0}", 1),
}
_COMPARISONS = {
    "eq": ("{0} == {1}", 2),
    "ne": ("{0} != {1}", 2),
    "lt": ("{0} < {1}", 2),
    "le": ("{0} <= {1}", 2),
    "gt": ("{0} > {1}", 2),
    "ge": ("{0} >= {1}", 2),
    "isnan": ("{0} != {0}", 2),
}
_FORMULAS = _ARITHMETIC | _OF_FLOATS | _OF_BITS | _COMPARISONS
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "logical_or"), "bitwise_or"),
    **dict.fromkeys(("mul", "minimum", "logical_and"), "bitwise_and"),
    "logical_not": "bitwise_not",
}
_SYNONYMS = {"clamp_min": "maximum", "clamp_max": "minimum", "relu": "maximum"}
# The last two are how torch_npu spells a cast.
_CASTS = ("convert_element_type", "_to_copy", "npu_dtype_cast", "_npu_dtype_cast")
_POWERS = (2, 3)


class Value(NamedTuple):
    """Half-precision values are held in fp32, and are rounded only by a cast or a store."""

    name: str
    dtype: torch.dtype


def held_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


class Code:
    """A stage, while it is being written. It is the `Arithmetic` of monoids on Ascend."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.loads: list[tuple[str, Operand]] = []
        self.lines: list[str] = []
        self.scratch_bytes = 0
        self.float_tests: set[str] = set()

    def stage(self, results: Sequence[Value] = (), stores: Sequence[Any] = ()) -> Stage:
        names = [result.name for result in results]
        return Stage(self.loads, self.lines, names, stores, self.scratch_bytes)

    def load(self, operand: Operand) -> Value:
        name = f"{self.prefix}_in{len(self.loads)}"
        self.loads.append((name, operand))
        return Value(name, operand.dtype)

    def assign(self, text: str, dtype: torch.dtype, scratch_bytes: int) -> Value:
        name = f"{self.prefix}{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.scratch_bytes += scratch_bytes
        return Value(name, dtype)

    def convert(self, x: Value | float, dtype: torch.dtype) -> Value:
        """To the type in which `dtype` is held."""
        held = held_type(dtype)
        if not isinstance(x, Value):
            return self.assign(f"tl.full((), {_literal(x, held)}, {triton_type(held)})", dtype, 0)
        if held_type(x.dtype) == held:
            return Value(x.name, dtype)
        text = f"{x.name} != 0" if held == torch.bool else f"{x.name}.to({triton_type(held)})"
        return self.assign(text, dtype, 2 * _width(x.dtype, held))

    def cast(self, x: Value | float, dtype: torch.dtype) -> Value:
        converted = self.convert(x, dtype)
        if held_type(dtype) == dtype:
            return converted
        return self.assign(f"{converted.name}.to({triton_type(dtype)}).to(tl.float32)", dtype, 6)

    def apply(self, op: str, dtype: torch.dtype, *operands: Value | float) -> Value:
        """`dtype` is the one to which the operands are promoted."""
        formula, tiles = _FORMULAS[_ON_BOOLS.get(op, op) if dtype == torch.bool else op]
        if op in _COMPARISONS and dtype == torch.bool:
            dtype = torch.int32  # one signed bit would order them the other way
        if op == "neg" and dtype == torch.uint8:
            formula = "0 - {0}"
        text = formula.format(*(self.convert(x, dtype).name for x in operands))
        result = self.assign(
            text, torch.bool if op in _COMPARISONS else dtype, tiles * _width(dtype)
        )
        if op in _COMPARISONS and dtype.is_floating_point:
            self.float_tests.add(result.name)
        return result

    def where(self, test: Value, dtype: torch.dtype, a: Value | float, b: Value | float) -> Value:
        if test.name not in self.float_tests:
            # For A5, Triton-Ascend 3.2 mistakes some tests of integers for masks that always hold.
            test = self.apply("ne", torch.float32, test, 0)
        names = ", ".join(self.convert(x, dtype).name for x in (a, b))
        return self.assign(f"tl.where({test.name}, {names})", dtype, 3 * _width(dtype))


def _width(*dtypes: torch.dtype) -> int:
    return max(4, *(dtype.itemsize for dtype in dtypes))


def _literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return str(int(bool(number)))
    if dtype.is_floating_point:
        is_huge = abs(number) >= 2.0**128 - 2.0**103  # it rounds to infinity
        number = math.copysign(math.inf, number) if is_huge else float(number)
        return repr(number) if math.isfinite(number) else f'float("{number}")'
    low = torch.iinfo(dtype).min
    return str((int(number) - low) % 2 ** (8 * dtype.itemsize) + low)


def _name(node: Node) -> str | None:
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    if not is_operator or node.target.namespace not in ("aten", "prims", "npu"):
        return None
    return _SYNONYMS.get(node.target._opname, node.target._opname)


def _operands(node: Node) -> list[Any]:
    return [*node.args, 0] if node.target is torch.ops.aten.relu.default else list(node.args)


def _numbers_fit(node: Node) -> bool:
    dtype = getattr(value(node.args[0]), "dtype", torch.bool)
    if dtype.is_floating_point or dtype == torch.bool:
        return True
    limits = torch.iinfo(dtype)
    return all(limits.min <= x <= limits.max for x in node.args if isinstance(x, int))


def is_expressible(node: Node) -> bool:
    """Whether `evaluate` can write this node."""
    name, result = _name(node), node.meta.get("val")
    if name is None or not isinstance(result, torch.Tensor) or result.dtype not in CHIP_DTYPES:
        return False
    for source in (source.meta.get("val") for source in node.all_input_nodes):
        if not isinstance(source, torch.SymInt | int) and not (
            isinstance(source, torch.Tensor)
            and source.dtype in CHIP_DTYPES
            and source.device == result.device
        ):
            return False
    if name in (*_CASTS, "clone"):
        return True
    if not set(node.kwargs) <= {"alpha", "approximate"}:
        return False
    if name in ("maximum", "minimum", *_COMPARISONS) and not _numbers_fit(node):
        return False  # torch's releases differ on what such a bound means
    if name == "pow":
        return isinstance(node.args[0], Node) and node.args[1] in _POWERS
    if name in ("add", "sub"):
        return result.dtype != torch.bool or (name == "add" and arguments(node)["alpha"] == 1)
    if result.dtype == torch.bool and name in _ARITHMETIC:
        return name in _ON_BOOLS
    if name in _OF_FLOATS:
        return result.dtype.is_floating_point
    return name in (*_FORMULAS, *_ON_BOOLS, "where")


def evaluate(code: Code, node: Node, read: Callable[[Any], Any]) -> Value:
    """`read` gives the value of an argument, and leaves a plain number as it is."""
    name, dtype = str(_name(node)), value(node).dtype
    if name == "clone":
        return read(node.args[0])
    if name in _CASTS:
        return code.cast(read(node.args[0]), dtype)
    if name == "gelu":
        variant = "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
        return code.apply(variant, dtype, read(node.args[0]))

    operands = [read(argument) for argument in _operands(node)]
    if name == "where":
        return code.where(code.convert(operands[0], torch.bool), dtype, *operands[1:])
    if name == "pow":
        square = code.apply("mul", dtype, operands[0], operands[0])
        return square if operands[1] == 2 else code.apply("mul", dtype, square, operands[0])
    if name in _COMPARISONS:
        examples = [0 if isinstance(x, torch.SymInt) else x for x in map(value, node.args)]
        dtype = torch.result_type(examples[0], examples[-1])
        operands = [x if isinstance(x, Value) else code.cast(x, dtype) for x in operands]
    elif name in ("add", "sub"):
        alpha, operands = read(arguments(node).get("alpha", 1)), operands[:2]
        if alpha != 1:
            operands[1] = code.apply("mul", dtype, operands[1], alpha)
    return code.apply(name, dtype, *operands)
