"""The weights that `grid_sample` and `interpolate` share."""

import torch
from torch import Tensor


def cubic(offset: Tensor) -> tuple[Tensor, Tensor]:
    """Keys's kernel with a = -3/4, and its derivative."""
    distance = offset.abs()
    is_near = distance <= 1
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = -0.75 * (distance - 1) * (distance - 2) * (distance - 2)
    near_slope = (3.75 * distance - 4.5) * distance
    far_slope = -0.75 * (distance - 2) * (3 * distance - 4)
    slope = torch.where(is_near, near_slope, far_slope)
    return torch.where(is_near, near, far), torch.where(offset < 0, -slope, slope)
