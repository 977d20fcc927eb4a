"""What shared statistics cost a training job: python -m benchmarks.training [PART ...]."""

import argparse
import copy
import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import bnserve
from benchmarks import report, timing
from benchmarks.timing import Call
from tests.servers import ServerProcess
from tests.torch.resnet import ResNet18

Row = list[object]

OBSERVATIONS = [
    ((), (17,), np.float32),
    ((), (376,), np.float32),
    ((), (84, 84), np.uint8),
    ((), (4, 84, 84), np.uint8),
    ((16,), (17,), np.float32),
]
"""(batch, channels, dtype)."""
IMAGES = [(32, 3, 32, 32), (128, 3, 32, 32), (8, 3, 224, 224), (32, 3, 224, 224)]
TENSORS = [(4, 16, 4, 4), (16, 64, 28, 28)]
SYNC_ROUNDS, SYNC_CHANNELS = 500, 64


class NumpyNormalizer:
    """Welford's update for one observation and Chan's for several, in few array operations."""

    def __init__(self, channels: tuple[int, ...]) -> None:
        self.count, self.mean, self.m2 = 0, np.zeros(channels), np.zeros(channels)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.ndim == self.mean.ndim:
            self.count += 1
            gap = x - self.mean
            self.mean += gap / self.count
            centred = x - self.mean
            self.m2 += gap * centred
        else:
            before, self.count = self.count, self.count + len(x)
            gap = x.mean(0, np.float64) - self.mean
            self.mean += gap * (len(x) / self.count)
            self.m2 += x.var(0, np.float64) * len(x) + gap * gap * (before * len(x) / self.count)
            centred = x - self.mean
        return (centred / np.sqrt(self.m2 / self.count + 1e-8)).astype(np.float32)


def observations(client: bnserve.Client, _: Path) -> str:
    def row(batch: tuple[int, ...], channels: tuple[int, ...], dtype: type) -> Row:
        seen = np.random.default_rng(0).uniform(0, 255, (5, *batch, *channels)).astype(dtype)
        bn = client.session("rl", str(seen.shape), channels=channels, convention="running")
        numpy = NumpyNormalizer(channels)
        with bn.local() as near:
            for x in seen:
                np.testing.assert_allclose(near.forward(x, update=True).y, numpy(x), 1e-5, 1e-6)
            contenders = {"numpy": lambda: numpy(x), "ours": lambda: near.forward(x, update=True).y}
            seconds = timing.race(contenders, rounds=30, sample_seconds=0.005)
        return [f"{x.shape} {x.dtype}", *compared(seconds["numpy"], seconds["ours"])]

    header = ["Observation", "NumPy", "`local()`", "Ratio"]
    return report.table(header, itertools.starmap(row, OBSERVATIONS))


def resnet(client: bnserve.Client, _: Path) -> str:
    def stepper(net: nn.Module, x: torch.Tensor) -> Call:
        optimizer, labels = torch.optim.SGD(net.parameters(), lr=1e-3), torch.arange(len(x))

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(net(x), labels)
            loss.backward()
            optimizer.step()
            return loss

        return step

    def row(shape: tuple[int, ...]) -> Row:
        plain, x = ResNet18(), torch.randn(shape)
        served = bnserve.torch.convert(copy.deepcopy(plain), client, f"resnet{shape}", local=True)
        steps = {"torch": stepper(plain, x), "ours": stepper(served, x)}
        torch.testing.assert_close(steps["ours"](), steps["torch"](), rtol=1e-4, atol=0)
        times = {name: list[float]() for name in steps}
        for _, name in itertools.product(range(25), steps):
            times[name].append(timing.seconds_per_call(steps[name], 1))
        return [shape, *compared(*map(statistics.median, times.values()))]

    return report.table(["Images", "PyTorch", "`local=True`", "Ratio"], map(row, IMAGES))


def layers(client: bnserve.Client, folder: Path) -> str:
    """Forward and Backward through the torch layer, against the same two calls made directly."""

    def rows(shape: tuple[int, ...]) -> Iterator[Row]:
        x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
        arrays, rounds = (x.detach().numpy(), dy.numpy()), itertools.count()

        def direct(runner: bnserve.Session | bnserve.Local, is_synced: bool) -> np.ndarray:
            sync = bnserve.Sync("direct", next(rounds), 0, 1) if is_synced else None
            result = runner.forward(arrays[0], training=True, sync=sync)
            return runner.backward(result, arrays[1]).dx

        def through(layer: nn.Module) -> torch.Tensor:
            return torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), dy)[0]

        for sync, local in itertools.product((False, True), repeat=2):
            mode = ("local" if local else "remote") + ", synced" * sync
            layer, model = nn.BatchNorm2d(shape[1]), f"{mode} {shape}"
            bnserve.torch.convert(layer, client, model, local=local, sync=sync)
            bn = client.session(model, "direct", channels=shape[1], convention="torch")
            with bn.local() as near:
                calls = {
                    "direct": functools.partial(direct, near if local else bn, sync),
                    "layer": functools.partial(through, layer),
                }
                np.testing.assert_array_equal(calls["layer"](), calls["direct"]())
                seconds = timing.race(calls, rounds=15, sample_seconds=0.01)
            yield [report.size(dy.nbytes), mode, *compared(seconds["direct"], seconds["layer"])]

    dist.init_process_group("gloo", (folder / "alone").as_uri(), world_size=1, rank=0)
    found = [row for shape in TENSORS for row in rows(shape)]
    dist.destroy_process_group()
    return report.table(["Tensor", "Mode", "Direct calls", "torch layer", "Ratio"], found)


def sync_round(client: bnserve.Client, folder: Path) -> str:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_rank, (client.connection.endpoint.address, folder, results), 2)
    seconds = results.get()
    rows = [[name, *compared(seconds["gloo all-reduce"], own)[1:]] for name, own in seconds.items()]
    return report.table([f"Two ranks, {SYNC_CHANNELS} channels", "One round", "Ratio"], rows)


def _rank(
    rank: int, address: str, folder: Path, results: "torch.multiprocessing.SimpleQueue"
) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "pair").as_uri(), world_size=2, rank=rank)
    x, sums = (
        np.random.default_rng(rank).normal(size=(4, SYNC_CHANNELS)),
        torch.zeros(2 * SYNC_CHANNELS + 1),
    )
    syncs = (bnserve.Sync("pair", number, rank, 2) for number in itertools.count())
    with (
        bnserve.connect(address) as client,
        client.session("pair", channels=SYNC_CHANNELS).local() as near,
    ):
        result = near.forward(x, training=True, sync=next(syncs))
        assert result.count == 2 * len(x)
        calls = {
            "gloo all-reduce": lambda: dist.all_reduce(sums),
            "synced `forward`": lambda: near.forward(x, training=True, sync=next(syncs)),
            "synced `backward`": lambda: near.backward(result, x, sync=next(syncs)),
        }
        # The ranks must make equally many calls, so these are counted and not timed out.
        times = {name: list[float]() for name in calls}
        for _, name in itertools.product(range(SYNC_ROUNDS // 20), calls):
            times[name].append(timing.seconds_per_call(calls[name], 20))
    if rank == 0:
        results.put({name: statistics.median(values) for name, values in times.items()})
    dist.destroy_process_group()


def compared(peer: float, ours: float) -> Row:
    return [report.duration(peer), report.duration(ours), f"{ours / peer:.2f}"]


PARTS = {"observations": observations, "resnet": resnet, "layers": layers, "sync": sync_round}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parts = [PARTS[name] for name in parser.parse_args().parts or PARTS]
    timing.restart_with_warm_allocator()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.manual_seed(0)
    print(report.hardware("numpy", "torch"))
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(folder) as server,
        server.connect() as client,
    ):
        for part in parts:
            print(f"\n{part(client, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
