"""What is timed, and the random tensors that it is given."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, float32

NODES, EDGES = 170_000, 2_300_000


@dataclass(frozen=True)
class Case:
    """`fn(*args)`, and its backward if any argument or parameter requires a gradient."""

    fn: Callable[..., Tensor]
    args: tuple[Tensor, ...]
    reference: Callable[..., Tensor] | None = None  # judges in float64, where `fn` cannot
    any_order: bool = False  # the result is right in any order, so it is judged sorted
    dynamic: bool = False  # in real use the sizes change at every step


@dataclass(frozen=True)
class Inputs:
    """Takes full sizes. If `tiny`, it shrinks them to what Triton's interpreter can run."""

    tiny: bool = False

    def size(self, full: int) -> int:
        return min(full, 4 * full.bit_length()) if self.tiny else full

    def normal(self, *shape: int, dtype: torch.dtype = float32) -> Tensor:
        return torch.randn([*map(self.size, shape)], dtype=dtype)

    def uniform(self, *shape: int, dtype: torch.dtype = float32) -> Tensor:
        return torch.rand([*map(self.size, shape)], dtype=dtype)

    def indices(self, rows: int, *shape: int, skew: float = 1) -> Tensor:
        """The busiest row is named by a share of about `rows ** (-1 / skew)`."""
        rows = self.size(rows)
        ranks = (self.uniform(*shape) ** skew * rows).long().clamp(max=rows - 1)
        return torch.randperm(rows)[ranks]
