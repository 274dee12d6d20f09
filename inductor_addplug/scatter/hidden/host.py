"""Numbers that the host must read, because eager raises an error there that can be caught."""

from typing import Any

import sympy
from torch._inductor import config, ir
from torch._inductor.virtualized import V

from ...report import Refusal
from ...settings import Settings


def cannot_wait(settings: Settings) -> Refusal | None:
    if settings.launcher == "cuda_graphs":
        return Refusal("it waits for the device, which a CUDA graph cannot")
    if not config.scalar_asserts:
        return Refusal("Inductor is set to make no checks on the host")
    return None


def read_natural(number: ir.TensorBox, symbol: sympy.Symbol, error: str) -> None:
    """Gives the symbol the value of a 0-d tensor, and raises the error if that is negative."""
    operations: list[Any] = [
        ir.DynamicScalar(symbol, (), number),
        ir.AssertScalar(sympy.Ge(symbol, 0, evaluate=False), error),
    ]
    for operation in operations:
        V.graph.register_buffer(operation, set_name=True)
        V.graph.register_operation(operation)
