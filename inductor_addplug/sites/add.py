"""Adds. The node itself is the site, since an add has nothing to normalise."""

import torch
from torch.fx import Node

aten = torch.ops.aten


def is_add(node: Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    op = getattr(node.target, "stands_for", node.target)  # See `inductor/retarget.py`.
    return is_tensor and op in (aten.add.Tensor, aten.add.Scalar)


def read(node: Node) -> Node:
    return node
