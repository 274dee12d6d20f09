"""Stock traces the gradient of `cumprod` as one more `cumprod` for every step. Ours is one scan."""

from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from .. import library
from ..graph.captured import bind, example, name_of
from . import faults


def differentiate_by_scan(node: Node, forward_mode: bool) -> None:
    """Our operator has derivatives of any order, but none in forward mode or under `torch.func`."""
    if (
        name_of(node) != "cumprod"
        or forward_mode
        or not faults.QUADRATIC_CUMPROD_GRADIENT.is_present
    ):
        return
    given, result = bind(node, "input", "dim"), example(node)
    if given is None or "out" in given or is_functorch_wrapped_tensor(result):
        return
    is_plain = type(result) is FakeTensor and result.is_floating_point() and result.ndim
    if is_plain and result.requires_grad:
        node.op, node.target, node.kwargs = "call_function", library.cumprod, {}
        node.args = given["input"], given["dim"], result.dtype
