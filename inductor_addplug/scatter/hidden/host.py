"""Numbers that the host must read, because eager raises an error there that can be caught."""

from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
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


@torch.library.custom_op("addplug::_required", mutates_args=())
def required(flag: torch.Tensor, error: str) -> torch.Tensor:
    """The same 0-d tensor, once the host has seen that it is true."""
    if not flag:
        raise RuntimeError(error)
    return flag.clone()


required.register_fake(lambda flag, error: torch.empty_like(flag))


@lowering.register_lowering(torch.ops.addplug._required.default, type_promotion_kind=None)
def _lower_required(flag: ir.TensorBox, error: str) -> ir.TensorBox:
    shape_env = V.graph.sizevars.shape_env
    with shape_env.ignore_fresh_unbacked_symbols():
        symbol = shape_env.create_unbacked_symint().node.expr
    number = lowering.sub(lowering.to_dtype(flag, torch.int64), 1)
    read_natural(number, symbol, error)
    return lowering.lowerings[torch.ops.aten.eq.Scalar](number, 0)
