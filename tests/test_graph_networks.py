"""Unchanged PyTorch Geometric models, trained under the plugin."""

import copy

import pytest
import torch
from support.harness import DEVICE, Run, generated_code, picks, plugged, rand, skewed
from torch_geometric import nn as gnn


def gradients(model, weights, x, edges):
    output = model(x, edges)
    return [output, *torch.autograd.grad(output.square().sum(), weights)]


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "tolerance"),
    [
        ("GCN", {"add_self_loops": False}, torch.float32, 1e-5),
        ("GCN", {"add_self_loops": False}, torch.bfloat16, 5e-2),
        ("GraphSAGE", {}, torch.float32, 1e-5),
        ("GAT", {"add_self_loops": False, "heads": 2}, torch.float32, 1e-4),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_training_step(kind, options, dtype, tolerance):
    net = getattr(gnn, kind)(128, 128, num_layers=2, out_channels=8, **options).to(DEVICE, dtype)
    x, edges = rand(17, 128, dtype=dtype), torch.stack([picks(17, 90), skewed(17, 90)])
    with generated_code() as modules:
        got = gradients(plugged(net), list(net.parameters()), x, edges)
    exact_net = copy.deepcopy(net).double()
    exact = gradients(exact_net, list(exact_net.parameters()), x.double(), edges)

    got, exact = (torch.cat([tensor.flatten() for tensor in tensors]) for tensors in (got, exact))
    assert (got - exact).norm() < tolerance * exact.norm()
    forward, backward = (Run([], module) for module in modules)
    assert "sorted_segments" in forward.templates
    assert {"sorted_segments", "atomic_rows"} & set(backward.templates)
    assert forward.templates.count("counting_sort") == 1  # every layer shares it
