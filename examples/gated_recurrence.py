"""A minGRU layer. `linear_recurrence` runs all its steps as one scan, and its backward as another.

With no GPU: TRITON_INTERPRET=1 ADDPLUG_FORCE=1 python examples/gated_recurrence.py
"""

import torch
from torch import Tensor, nn

from inductor_addplug import ops

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, length, width = (8, 4096, 768) if device == "cuda" else (2, 20, 16)


class MinGRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keep, self.candidate = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """The states of a whole sequence. Pass the last one on to continue it."""
        keep = self.keep(x).sigmoid()
        return ops.linear_recurrence(keep, (1 - keep) * self.candidate(x), dim=1, initial=state)

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        """One step of the same, for generating."""
        return torch.lerp(self.candidate(x), state, self.keep(x).sigmoid())


torch.manual_seed(0)
with torch.device(device):
    layer, x, state = MinGRU(), torch.randn(batch, length, width), torch.randn(batch, width)

states = torch.compile(layer, backend="addplug", fullgraph=True)(x, state)
states.square().mean().backward()
print(f"Norm of the gate's gradient: {layer.keep.weight.grad.norm():.3g}")

with torch.no_grad():
    for token in x.unbind(1):
        state = layer.step(token, state)
    error = float((states[:, -1] - state).norm() / state.norm())
print(f"Error of the last state against {length:,} single steps: {error:.0e}")
