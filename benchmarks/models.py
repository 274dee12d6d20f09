"""The models that are timed: plain PyTorch, with random weights and no dropout."""

from collections.abc import Callable
from itertools import pairwise

import torch
from inputs import EDGES, NODES, Case, Inputs
from torch import Tensor, nn
from torch.nn import functional

Built = tuple[nn.Module, tuple[Tensor, ...]]


def _sum_at(index: Tensor, values: Tensor, rows: int) -> Tensor:
    return values.new_zeros(rows, *values.shape[1:]).index_add(0, index, values)


def _degrees(destination: Tensor, like: Tensor) -> Tensor:
    """Counted in float32, since bfloat16 cannot count past 256."""
    ones = torch.ones_like(destination, dtype=torch.float32)
    return _sum_at(destination, ones, len(like)).to(like.dtype)


class Convolution(nn.Module):
    """The layer of a GCN: a sum over neighbours, normalised by both degrees."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, source: Tensor, destination: Tensor) -> Tensor:
        scale = _degrees(destination, x).rsqrt()
        messages = self.linear(x)[source] * (scale[source] * scale[destination])[:, None]
        return _sum_at(destination, messages, len(x)) + self.bias


class NeighbourMean(nn.Module):
    """The layer of GraphSAGE."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.others = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, source: Tensor, destination: Tensor) -> Tensor:
        mean = _sum_at(destination, x[source], len(x)) / _degrees(destination, x)[:, None]
        return self.own(x) + self.others(mean)


class EdgeAttention(nn.Module):
    """The layer of a GAT: for each head, a softmax over the edges into a node."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.sending = nn.Parameter(torch.randn(heads, width // heads) * width**-0.5)
        self.receiving = nn.Parameter(torch.randn(heads, width // heads) * width**-0.5)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, source: Tensor, destination: Tensor) -> Tensor:
        h = self.linear(x).unflatten(1, self.sending.shape)
        sent, received = (h * self.sending).sum(2), (h * self.receiving).sum(2)
        score = functional.leaky_relu(sent[source] + received[destination], 0.2)
        top = torch.zeros_like(sent).scatter_reduce(
            0, destination[:, None].expand_as(score), score.detach(), "amax", include_self=False
        )
        weight = (score - top[destination]).exp()
        weight = weight / _sum_at(destination, weight, len(x))[destination]
        return _sum_at(destination, h[source] * weight[..., None], len(x)).flatten(1) + self.bias


class NodeClassifier(nn.Module):
    def __init__(self, layer: type[nn.Module], width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width) for _ in range(depth))
        self.head = nn.Linear(width, 40)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edges[0], edges[1]).relu()
        return self.head(x)


def graph_network(make: Inputs, layer: type[nn.Module]) -> Built:
    """The edges are sorted by source and hold every self-loop. The top degree is about 12,000."""
    x = make.normal(NODES, 128)
    links = torch.stack([make.indices(NODES, EDGES, skew=2.3) for _ in range(2)])
    edges = torch.cat([links, torch.arange(len(x)).expand(2, -1)], 1)
    edges = edges[:, edges[0].argsort(stable=True)].contiguous()
    return NodeClassifier(layer, x.shape[1], depth=1 if make.tiny else 3), (x, edges)


def _perceptron(*widths: int) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.ReLU(), nn.Linear(*pair))]
    return nn.Sequential(*layers[1:])


class Recommender(nn.Module):
    """Like DLRM: bags of embeddings and dense features meet in all their dot products."""

    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.dense = _perceptron(16, 4 * width, 2 * width, width)
        self.head = _perceptron(width + (tables + 1) ** 2, 8 * width, 4 * width, 2 * width, 1)

    def forward(self, dense: Tensor, *ids: Tensor) -> Tensor:
        dense = self.dense(dense)
        vectors = torch.stack([dense, *(bag(i) for bag, i in zip(self.bags, ids, strict=True))], 1)
        return self.head(torch.cat([dense, (vectors @ vectors.mT).flatten(1) / dense.shape[1]], 1))


def recommender(make: Inputs) -> Built:
    batch, rows, bag_sizes = 32_768, 200_000, (16, 16, 16, 16, 16, 1, 1)
    ids = [make.indices(rows, batch, size, skew=3) for size in bag_sizes]
    return Recommender(len(ids), make.size(rows), make.size(128)), (make.normal(batch, 16), *ids)


class GatedRecurrence(nn.Module):
    """`h[t] = (1 - z[t]) h[t-1] + z[t] c[t]`, as in minGRU: two scans over logarithms."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inward, self.outward = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, candidate = self.inward(x).chunk(2, -1)
        decay = -functional.softplus(gate).cumsum(1)
        new = -functional.softplus(-gate) - functional.softplus(-candidate)
        return x + self.outward((decay + (new - decay).logcumsumexp(1)).exp())


class Attention(nn.Module):
    """A transformer's block. It has no scatter and no scan, so there is nothing to gain."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inward = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.outward = nn.Linear(width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), _perceptron(width, 4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.inward(x).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.outward(seen.transpose(1, 2).flatten(2))
        return x + self.mix(x)


def sequence_model(make: Inputs, block: type[nn.Module], batch: int, length: int) -> Built:
    x = make.normal(2, 12, 16) if make.tiny else make.normal(batch, length, 512)
    return nn.Sequential(block(x.shape[2]), block(x.shape[2])), (x,)


def step_of(
    make: Inputs,
    build: Callable[[Inputs], Built],
    dtype: torch.dtype,
    training: bool,
    dynamic: bool = False,
) -> Case:
    model, args = build(make)
    # Some libraries' layers ignore the default device.
    model.to(args[0].device, dtype).train(training).requires_grad_(training)
    args = tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in args)
    return Case(model, args, dynamic=dynamic)
