"""Under torchrun, with a compiler on rank 0 alone. Both ranks must end on the weights of the uncompiled job."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import gpuguard  # noqa: F401


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [
        parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter for parameter in model.parameters()
    ]


def replicated(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)  # Dynamo splits the graph at each bucket


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 2)

    def forward(self, x):
        return self.third(self.second(self.first(x).tanh()).tanh())


if __name__ == "__main__":
    if os.environ["RANK"] == "1":
        os.environ.update(PATH="", TORCHINDUCTOR_CACHE_DIR=os.environ["TORCHINDUCTOR_CACHE_DIR"] + "-1")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    start, batches = Net(), torch.randn(2, 2, 4, 6)[:, dist.get_rank()]
    for distribute in (replicated, sharded):
        torch._dynamo.reset()
        expected = train(distribute(copy.deepcopy(start)), batches)
        assert_close(train(torch.compile(distribute(copy.deepcopy(start))), batches), expected)
    dist.barrier()
    dist.destroy_process_group()
