"""Two CPU processes train one net under DistributedDataParallel, and normalize as one batch."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import bnserve
import bnserve_server

RANKS, STEPS = 2, 30


def train(rank: int, address: str, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", Path(folder, "group").as_uri(), world_size=RANKS, rank=rank)
    net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    with bnserve.connect(address) as client:
        bnserve.torch.convert(net, client, "demo", local=True, sync=True)
        parallel = nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        for step in range(STEPS):
            x = torch.randn(32, 4)
            loss = nn.functional.mse_loss(parallel(x), x.sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if rank == 0 and step in (0, STEPS - 1):
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
        bnserve.torch.push(net)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with (
        tempfile.TemporaryDirectory() as folder,
        bnserve_server.serve(store=Path(folder, "store.sqlite")) as server,
        bnserve.connect(server.address) as client,
    ):
        torch.multiprocessing.spawn(train, (server.address, folder), RANKS)
        state = client.session("demo", "1").state()
        print(f"the session counted {state.batches} batches and {state.count} samples")
