"""The gradient of `cumprod` as one reverse scan.

Stock traces it as several scans, and torch 2.11 as one more `cumprod` for every step.
"""

from torch.fx import Node

from .. import library
from ..graph.captured import bind, example, is_plain, name_of


def differentiate_by_scan(node: Node, forward_mode: bool) -> None:
    """Our operator has derivatives of any order, but none in forward mode or under `torch.func`."""
    if name_of(node) != "cumprod" or forward_mode:
        return
    given, result = bind(node, "input", "dim"), example(node)
    if given is None or "out" in given or not is_plain(result):
        return
    if result.is_floating_point() and result.ndim and result.requires_grad:
        node.op, node.target, node.kwargs = "call_function", library.cumprod, {}
        node.args = given["input"], given["dim"], result.dtype
