"""Models of PyTorch Geometric and Transformers, with random weights and no dropout.

Each is prepared as the guide advises, so that it compiles as one graph. Each imports its own
library, since the other parts need neither.
"""

import torch
from inputs import EDGES, NODES, Inputs
from models import Built
from torch import Tensor, nn

PACKAGES = "torch_geometric", "transformers"


def _whole_graph(make: Inputs) -> tuple[Tensor, Tensor]:
    from torch_geometric.utils import to_undirected

    links = torch.stack([make.indices(NODES, EDGES // 2, skew=skew) for skew in (1, 2.7)])
    return make.normal(NODES, 128), to_undirected(links)


def gcn(make: Inputs) -> Built:
    from torch_geometric.nn import GCN
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    x, edges = _whole_graph(make)
    model = GCN(x.shape[1], x.shape[1], 1 if make.tiny else 3, make.size(40), normalize=False)
    return model, (x, *gcn_norm(edges, None, len(x)))


def gatv2(make: Inputs) -> Built:
    from torch_geometric.nn import GAT
    from torch_geometric.utils import add_remaining_self_loops

    x, edges = _whole_graph(make)
    sizes = x.shape[1], x.shape[1], 1 if make.tiny else 2, make.size(40)
    model = GAT(*sizes, v2=True, heads=4, add_self_loops=False)
    return model, (x, add_remaining_self_loops(edges, num_nodes=len(x))[0])


class SeedClassifier(nn.Module):
    """Only the seeds, which come first, have all their neighbours in the batch."""

    def __init__(self, width: int, depth: int, seeds: int) -> None:
        from torch_geometric.nn import GraphSAGE

        super().__init__()
        self.network, self.seeds = GraphSAGE(width, 2 * width, depth, 48), seeds

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return self.network(x, edges)[: self.seeds]


def sampled_sage(make: Inputs) -> Built:
    """Each hop draws neighbours for the nodes that the last one added, as a sampler does."""
    totals = (0, 4, 12, 30, 50) if make.tiny else (0, 1024, 15_000, 130_000, 450_000)
    hops = []
    for hop, fan_out in enumerate((3, 2, 2) if make.tiny else (15, 10, 5)):
        destination = torch.arange(totals[hop], totals[hop + 1]).repeat_interleave(fan_out)
        hops.append(torch.stack([torch.randint_like(destination, totals[hop + 2]), destination]))
    x = torch.randn(totals[-1], make.size(128))
    return SeedClassifier(x.shape[1], 1 if make.tiny else 3, totals[1]), (x, torch.cat(hops, 1))


class MoleculeRegressor(nn.Module):
    def __init__(self, width: int, depth: int, molecules: int) -> None:
        from torch_geometric.nn import MLP, GINEConv, SumAggregation

        super().__init__()
        self.atoms, self.bonds = nn.Embedding(100, width), nn.Embedding(4, width)
        self.layers = nn.ModuleList(GINEConv(MLP([width] * 3, norm=None)) for _ in range(depth))
        self.pool, self.head, self.molecules = SumAggregation(), nn.Linear(width, 1), molecules

    def forward(self, atoms: Tensor, bonds: Tensor, edges: Tensor, molecule: Tensor) -> Tensor:
        x, along = self.atoms(atoms), self.bonds(bonds)
        for layer in self.layers:
            x = layer(x, edges, along).relu()
        return self.head(self.pool(x, molecule, dim_size=self.molecules))


def molecules(make: Inputs) -> Built:
    """Each is a tree of 12 to 39 atoms. Most atoms are of a few elements."""
    from torch_geometric.utils import to_undirected

    sizes = torch.randint(12, 40, (3 if make.tiny else 512,))
    molecule = torch.repeat_interleave(sizes)
    place = torch.arange(len(molecule)) - (sizes.cumsum(0) - sizes)[molecule]
    (child,) = place.nonzero(as_tuple=True)
    parent = child - torch.minimum(torch.randint_like(child, 1, 4), place[child])
    edges = to_undirected(torch.stack([child, parent]))
    atoms = (100 * torch.rand(len(molecule)) ** 8).long()
    model = MoleculeRegressor(make.size(256), 1 if make.tiny else 4, len(sizes))
    return model, (atoms, torch.randint_like(edges[0], 4), edges, molecule)


class Mamba(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        from transformers import MambaConfig, MambaModel
        from transformers.models.mamba import modeling_mamba

        super().__init__()
        # Torch 2.11 claims to be exporting, and the model would then unroll its loop.
        modeling_mamba.is_torchdynamo_exporting = lambda: False
        config = MambaConfig(vocab_size=vocabulary, hidden_size=width, num_hidden_layers=1)
        self.network = MambaModel(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(tokens, use_cache=False).last_hidden_state


def mamba(make: Inputs, batch: int, length: int) -> Built:
    vocabulary, shape = make.size(50_280), (2, 4) if make.tiny else (batch, length)
    return Mamba(vocabulary, 8 if make.tiny else 768), (torch.randint(vocabulary, shape),)


class DeformableAttention(nn.Module):
    """Every pixel of every level attends to four points on each level."""

    def __init__(self, width: int, levels: list[tuple[int, int]]) -> None:
        from transformers import DeformableDetrConfig, ResNetConfig
        from transformers.models.deformable_detr.modeling_deformable_detr import (
            DeformableDetrMultiscaleDeformableAttention,
        )

        super().__init__()
        # No backbone is built, but the default one's settings would need timm.
        config = DeformableDetrConfig(
            backbone_config=ResNetConfig(), d_model=width, num_feature_levels=len(levels)
        )
        self.attention = DeformableDetrMultiscaleDeformableAttention(config, 8, 4)
        self.levels = levels

    def forward(self, pixels: Tensor, centres: Tensor, shapes: Tensor) -> Tensor:
        return self.attention(
            pixels,
            encoder_hidden_states=pixels,
            reference_points=centres[None, :, None],
            spatial_shapes=shapes,
            spatial_shapes_list=self.levels,
        )[0]


def deformable_attention(make: Inputs) -> Built:
    """The feature maps of two images of 768 x 1,024."""
    levels = [(3, 4), (2, 2)] if make.tiny else [(96 >> n, 128 >> n) for n in range(4)]
    grids = [
        torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in level)) for level in levels
    ]
    centres = torch.cat(grids).flip(1)
    pixels = torch.randn(2, len(centres), 16 if make.tiny else 256)
    return DeformableAttention(pixels.shape[2], levels), (pixels, centres, torch.tensor(levels))
