"""Gives `interpolate` a gradient of one node, in the graph that Dynamo captured.

Stock decomposes the call before autograd sees it, and so scatters once for each tap.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...graph.captured import call_like, example, is_plain
from ...hardware.targets import Gpu
from ...settings import Settings
from .resampling import gathered, obstacle_to_gathering

_MODES = {
    **{mode: mode for mode in ("nearest", "nearest-exact")},
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    "bicubic": "cubic",
}


def differentiate_by_gathers(node: Node, forward_mode: bool, gpu: Gpu, settings: Settings) -> None:
    """Our operator has no derivative in forward mode or under `torch.func`."""
    if node.target is not F.interpolate or forward_mode:
        return
    bound = inspect.signature(F.interpolate).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given, result = bound.arguments, example(node)
    source, mode = given["input"], _MODES.get(given["mode"])
    image, factors = example(source), given["scale_factor"]
    if not (mode and is_plain(image) and result.requires_grad) or given["antialias"]:
        return
    if factors is None or given["recompute_scale_factor"]:
        factors = 0.0
    factors = list(factors) if isinstance(factors, Sequence) else [factors] * (image.ndim - 2)
    if not all(isinstance(factor, int | float) for factor in factors):
        return
    if obstacle_to_gathering(result, image, image.ndim - 2, False, gpu, settings):
        return
    with node.graph.inserting_before(node):
        node.replace_input_with(source, call_like(node, torch.detach, source))
    users, how = list(node.users), (mode, list(map(float, factors)), bool(given["align_corners"]))
    with node.graph.inserting_after(node):
        joined = call_like(node, torch.ops.addplug._interpolated.default, node, source, *how)
    joined.meta["example_value"] = result
    node.replace_all_uses_with(joined, users.__contains__)


class _Interpolated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, image: Tensor, *how: Any) -> Tensor:
        context.how = list(image.shape[2:]), *how
        return result.clone()  # Autograd would refuse an update of a view.

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, interpolate_backward(grad, *context.how), None, None, None


torch.library.define(
    "addplug::_interpolated",
    "(Tensor result, Tensor image, str mode, float[] factors, bool aligns_corners) -> Tensor",
)
torch.library.impl("addplug::_interpolated", "CompositeImplicitAutograd", _Interpolated.apply)


@torch.library.custom_op("addplug::interpolate_backward", mutates_args=())
def _backward(
    grad: Tensor, sizes: Sequence[int], mode: str, factors: Sequence[float], aligns_corners: bool
) -> Tensor:
    """It runs only if backward is handed to another backend, or Inductor leaves it to ATen."""
    return gathered(grad, sizes, mode, factors, aligns_corners)


_backward.register_fake(lambda grad, sizes, *_: grad.new_empty(*grad.shape[:2], *sizes))
interpolate_backward = torch.ops.addplug.interpolate_backward.default
