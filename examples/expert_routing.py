"""Routes tokens to experts of fixed capacity. `fetch_add` hands out the slots, with no host wait.

With no GPU: TRITON_INTERPRET=1 ADDPLUG_FORCE=1 python examples/expert_routing.py
"""

import torch
from torch import Tensor

from inductor_addplug import ops

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width, experts = (65_536, 512, 64) if device == "cuda" else (40, 16, 4)
capacity = tokens // experts


@torch.compile(backend="addplug", fullgraph=True)
def mixture(x: Tensor, expert: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each token times its expert's matrix, or zero if that expert was full; and which fitted."""
    demand = torch.zeros(experts, dtype=torch.int32, device=x.device)
    slot = ops.fetch_add(demand, expert, 1)  # 0, 1, 2, ... within each expert
    fits = slot < capacity
    place = expert * capacity + slot.clamp(max=capacity - 1)
    batches = x.new_zeros(experts * capacity, width).index_add(0, place, x * fits[:, None])
    results = batches.view(experts, capacity, width) @ weights
    return results.flatten(0, 1)[place] * fits[:, None], fits


torch.manual_seed(0)
with torch.device(device):
    x, router = torch.randn(tokens, width), torch.randn(width, experts)
    weights = torch.randn(experts, width, width) / width**0.5

expert = (x @ router).argmax(1)
y, fits = mixture(x, expert, weights)

expected = torch.zeros_like(y)
for number, matrix in enumerate(weights):
    served = fits & (expert == number)
    expected[served] = x[served] @ matrix
error = float((y - expected).norm() / expected.norm())
print(f"{int(fits.sum()):,} of {tokens:,} tokens fitted. Error against a loop: {error:.0e}")
