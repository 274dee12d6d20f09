"""Run by `torchrun`: trains under DDP and FSDP2, and compares with one eager process."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.harness import DEVICE, FORCE, Run, generated_code

NODES, EDGES, WIDTH = (3001, 40_001, 128) if DEVICE == "cuda" else (7, 20, 4)
SCAN = "lookback" if DEVICE == "cuda" else "column_walk"  # Columns so long are cut up.


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, src, dst):
        summed = torch.zeros_like(x).index_add(0, dst, self.linear(x)[src])
        return (summed.tanh().cumsum(0) / NODES).tanh() + x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x, src, dst):
        for layer in self.layers:
            x = layer(x, src, dst)
        return x.square().mean()


def batch(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    x = torch.randn(NODES, WIDTH, generator=generator, dtype=torch.float64)
    src, dst = (torch.randint(NODES, (EDGES,), generator=generator) for _ in range(2))
    return x.to(DEVICE), src.to(DEVICE), dst.to(DEVICE)


def trained(net, ranks):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for step in range(2):
        optimizer.zero_grad()
        (sum(net(*batch(step, rank)) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return list(net.parameters())


def with_ddp(net):
    # Small buckets make Dynamo split the graph between the layers.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 100
    wrapped = DistributedDataParallel(net, bucket_cap_mb=1e-4)
    return trained(torch.compile(wrapped, backend="addplug", options=FORCE), [dist.get_rank()])


def with_fsdp2(net):
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for layer in net.layers:
        layer.compile(backend="addplug", options=FORCE)
        fully_shard(layer, mesh=mesh)
    return trained(fully_shard(net, mesh=mesh), [dist.get_rank()])


def main():
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # NCCL wants a GPU for each rank
    torch.manual_seed(0)
    start = Net().to(DEVICE, torch.float64)
    alone = trained(copy.deepcopy(start), range(dist.get_world_size()))
    assert not torch.allclose(alone[0], next(start.parameters()), rtol=0, atol=1e-7)
    for train in (with_ddp, with_fsdp2):
        torch.compiler.reset()
        with generated_code() as modules:
            weights = train(copy.deepcopy(start))
        for got, want in zip(weights, alone, strict=True):
            if train is with_fsdp2:
                got, want = got.to_local(), want.chunk(dist.get_world_size())[dist.get_rank()]
            torch.testing.assert_close(got, want, rtol=0, atol=1e-11)
        templates = set(Run([], "".join(modules)).templates)
        assert SCAN in templates and {"atomic_rows", "sorted_segments"} & templates, templates
        assert train is with_fsdp2 or len(modules) > 2
        print(f"{train.__name__} matches")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
