"""Trains a graph network to find communities. Only the backend's name is not plain PyTorch.

With no GPU: TRITON_INTERPRET=1 ADDPLUG_FORCE=1 python examples/graph_network.py
"""

import torch
from torch import Tensor, nn

device = "cuda" if torch.cuda.is_available() else "cpu"
nodes, edges, width, steps = (200_000, 3_000_000, 128, 50) if device == "cuda" else (32, 200, 16, 3)
communities = 4


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head = nn.Linear(width, communities)

    def forward(self, x: Tensor, source: Tensor, destination: Tensor, weight: Tensor) -> Tensor:
        for layer in self.layers:
            # The gather, the product, the sum and the relu fuse, so no message is ever stored.
            messages = layer(x)[source] * weight[:, None]
            x = torch.zeros_like(x).index_add(0, destination, messages).relu()
        return self.head(x)


torch.manual_seed(0)
with torch.device(device):
    # Edges stay within a community, of which each node's features give a faint hint.
    label = torch.arange(nodes) % communities
    source = torch.randint(nodes, (edges,))
    destination = torch.randint(nodes // communities, (edges,)) * communities + label[source]
    weight = 1 / destination.bincount()[destination]
    features = torch.randn(nodes, width) + 0.3 * torch.randn(communities, width)[label]
    network = Network()

model = torch.compile(network, backend="addplug")
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
losses = []
for _ in range(steps):
    loss = nn.functional.cross_entropy(model(features, source, destination, weight), label)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
print(f"In {steps} steps the loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
