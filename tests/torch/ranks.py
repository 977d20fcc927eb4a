"""One rank of test_distributed.py: python -m tests.torch.ranks FOLDER ADDRESS RANK."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import bnserve
from testing.servers import wait_until

STEPS = 6
SPLITS = [4, 1, 0, 7, 3, 4]
"""How many of each step's 8 samples go to rank 0."""
JOBS = {
    "remote": {"local": False},
    "local": {"local": True},
    "reentrant": {"local": False, "reentrant": True},
    "non_reentrant": {"local": True, "reentrant": False},
}
SHARDED = ["sharded_then_converted", "converted_then_sharded"]
RESTARTED = ["remote", "local"]


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.stem = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh())
        self.body = nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.Tanh(), nn.Conv2d(3, 1, 2))
        self.double()

    def forward(self, x):
        if self.reentrant is None:
            return self.body(self.stem(x))
        return checkpoint(self.body, self.stem(x), use_reentrant=self.reentrant)


def train(net, shard=lambda x, step: x, ranks=1, before=lambda step: None):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    batches = torch.randn(STEPS, 8, 2, 5, 5, generator=torch.Generator().manual_seed(1)).double()
    for step, x in enumerate(batches):
        before(step)
        optimizer.zero_grad()
        # DistributedDataParallel averages the ranks' gradients.
        ((net(shard(x, step)) - 1).square().sum() * ranks / len(x)).backward()
        optimizer.step()


def train_sharded(client, job, rank):
    net, mesh = Net(), init_device_mesh("cpu", (2,))
    steps = [
        lambda: [fully_shard(part, mesh=mesh) for part in (net.stem[1], net.body, net)],
        lambda: bnserve.torch.convert(net, client, job, sync=True, local=True),
    ]
    for step in steps if job == SHARDED[0] else steps[::-1]:
        step()
    train(net, lambda x, _: x[rank::2], 2)
    if rank == 0:
        net.state_dict()  # It must not wait for the other rank.
    bnserve.torch.push(net)
    dist.barrier()
    bnserve.torch.pull(net)
    state = bnserve.torch.revert(net).state_dict()
    state = {name: getattr(t, "full_tensor", t.clone)() for name, t in state.items()}
    net(torch.randn(4, 2, 5, 5).double())
    return state


def check_tracing(client, rank):
    """Train a compiled synced net, after everything that it must refuse."""
    net, x = Net(), torch.randn(4, 2, 5, 5).double()
    bnserve.torch.convert(net, client, "refusing", sync=True, local=True)
    for call, advice in [
        (lambda: torch.compile(net, fullgraph=True, backend="eager")(x), "without fullgraph"),
        (lambda: torch.export.export(net, (x,)), "eval"),
        (lambda: torch.jit.trace(net, x), "eval"),
        (lambda: torch.func.grad(lambda x: net(x).sum())(x), "eval"),
        (lambda: net(x).sum().backward(create_graph=True), "without sync"),
    ]:
        with pytest.raises(Exception, match=advice):
            call()
    torch.compiler.reset()
    net = bnserve.torch.convert(Net(), client, "compiled", sync=True, local=True)
    parallel = nn.parallel.DistributedDataParallel(net)
    train(torch.compile(parallel, backend="eager"), lambda x, _: x[rank::2], 2)
    return net.state_dict()


def main(folder, address, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", world_size=2, rank=rank)
    client, results = bnserve.connect(address), {}

    def shard(x, step):
        return x.tensor_split([SPLITS[step]])[rank]

    def pause(step):
        """Rank 0 goes on into the step's first round, and waits there while the server dies."""
        if job in RESTARTED and step == STEPS // 2 and rank == 1:
            (folder / f"{job}.paused").touch()
            wait_until((folder / f"{job}.killed").exists, 120)

    for job, options in JOBS.items():
        net = Net(options.get("reentrant"))
        bnserve.torch.convert(net, client, job, sync=True, local=options["local"])
        train(nn.parallel.DistributedDataParallel(net), shard, 2, pause)
        results[job] = net.state_dict()

    # With no sync, each rank's buffers are at another version when rank 0's are broadcast.
    net = bnserve.torch.convert(Net(), client, "unsynced")
    train(nn.parallel.DistributedDataParallel(net), lambda x, _: x[rank::2], 2)

    bnserve.torch.push(net)

    net = nn.SyncBatchNorm.convert_sync_batchnorm(Net())
    wrapped = nn.parallel.DistributedDataParallel(
        bnserve.torch.convert(net, client, "sync_batch_norm")
    )
    train(wrapped, shard, 2)
    results["sync_batch_norm"] = net.state_dict()

    # A later launch starts again from round 0, with other data.
    net = bnserve.torch.convert(Net(), client, "reentrant", sync=True, state="module")
    train(nn.parallel.DistributedDataParallel(net), lambda x, _: x[rank::2], 2)
    results["relaunched"] = net.state_dict()

    for job in SHARDED:
        results[job] = train_sharded(client, job, rank)
    results["compiled"] = check_tracing(client, rank)

    torch.save(results, folder / f"rank{rank}.pt")
    client.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
