"""What shared statistics cost a training job: python -m benchmarks.training [PART ...].

NETS=MLP,ResNet-18 in the environment narrows the part `nets`.
"""

import argparse
import copy
import functools
import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import bnserve
from benchmarks import report, timing
from benchmarks.timing import Call
from testing.nets import NETS
from testing.servers import ServerProcess

Row = list[object]

OBSERVATIONS = [
    ((), (17,), np.float32),
    ((), (376,), np.float32),
    ((), (84, 84), np.uint8),
    ((), (4, 84, 84), np.uint8),
    ((16,), (17,), np.float32),
]
"""(batch, channels, dtype)."""
IMAGES = list(itertools.product([(32, 3, 32, 32), (8, 3, 128, 128)], ["NCHW", "NHWC"]))
VECTORS = [((64, 784), "NC"), ((1024, 784), "NC")]
NET_SECONDS = 2.5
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


def nets(client: bnserve.Client, _: Path) -> str:
    """A training step and an inference, plain and with `local=True`.

    The two take turns step by step, which a write in the background would disturb for both. So
    that write is timed apart, and charged to the converted net in full for each second it runs.
    """

    def stepper(net: nn.Module, x: torch.Tensor) -> Call:
        optimizer, labels = (
            torch.optim.SGD(net.parameters(), lr=1e-4),
            torch.randint(10, x.shape[:1]),
        )

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), labels).backward()
            optimizer.step()

        return step

    def speed(plain: Call, ours: Call, write: Call, seconds: float) -> tuple[float, float]:
        """Return plain PyTorch's time, and our speed against it."""
        times, writes, deadline = (
            list[tuple[float, float]](),
            list[float](),
            time.monotonic() + seconds,
        )
        plain(), ours(), write()
        while len(times) < 7 or time.monotonic() < deadline:
            order = (plain, ours) if len(times) % 2 else (ours, plain)
            taken = {call: timing.seconds_per_call(call, 1) for call in order}
            times.append((taken[plain], taken[ours]))
            if len(writes) < 3:
                writes.append(timing.seconds_per_call(write, 1))
        ratio = statistics.median(theirs / own for theirs, own in times)
        return statistics.median(theirs for theirs, _ in times), ratio / (
            1 + statistics.median(writes)
        )

    def row(name: str, shape: tuple[int, ...], order: str) -> Row:
        plain, x, model = NETS[name](), torch.randn(shape), client.model(f"{name} {shape} {order}")
        if order == "NHWC":
            plain, x = (each.to(memory_format=torch.channels_last) for each in (plain, x))
        # Sharing the parameters keeps their place in memory out of the comparison.
        served = copy.deepcopy(plain, {id(each): each for each in plain.parameters()})
        bnserve.torch.convert(served, client, model.name, local=True, flush_every=math.inf)
        torch.testing.assert_close(served(x), plain(x), rtol=1e-2, atol=1e-2)
        session = client.session(model.name, model.layers()[0].layer)
        # Reading a session first writes the net's batches. An idle net reads its model instead.
        training = speed(stepper(plain, x), stepper(served, x), session.state, NET_SECONDS)
        plain.eval(), served.eval()
        with torch.no_grad():
            plain.load_state_dict(served.state_dict())
            torch.testing.assert_close(served(x), plain(x), rtol=1e-2, atol=1e-2)
            inference = speed(lambda: plain(x), lambda: served(x), model.states, NET_SECONDS / 2)
        ratios.append((training[1], inference[1]))
        figures = (
            (report.duration(seconds), f"{ratio:.2f}×") for seconds, ratio in (training, inference)
        )
        return [name, shape, order, *itertools.chain(*figures)]

    ratios, chosen = list[tuple[float, float]](), os.environ.get("NETS", ",".join(NETS)).split(",")
    rows = [row(name, *cell) for name in chosen for cell in (VECTORS if name == "MLP" else IMAGES)]
    means = [f"{timing.geometric_mean(column):.3f}×" for column in zip(*ratios, strict=True)]
    header = ["Net", "Input", "Order", "Plain step", "Speed", "Plain inference", "Speed"]
    return report.table(header, [*rows, ["Geometric mean", "", "", "", means[0], "", means[1]]])


def gpu_nets(client: bnserve.Client, _: Path) -> str:
    """Training steps and inferences on a GPU under bfloat16 autocast, in bursts of five."""

    def burst(net: nn.Module, x: torch.Tensor) -> Call:
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)
        labels = torch.randint(10, x.shape[:1], device="cuda")

        def steps() -> None:
            for _ in range(5):
                with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(net.training):
                    loss = nn.functional.cross_entropy(net(x), labels)
                if net.training:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
            torch.cuda.synchronize()

        return steps

    def row(name: str, batch: int, order: str) -> Row:
        form = torch.channels_last if order == "NHWC" else torch.contiguous_format
        plain, x = (
            each.to("cuda", memory_format=form)
            for each in (NETS[name](), torch.randn(batch, 3, 224, 224))
        )
        model = f"{name} {batch} {order}"
        served = bnserve.torch.convert(copy.deepcopy(plain), client, model, local=True)
        torch.testing.assert_close(served(x), plain(x), rtol=5e-2, atol=5e-2)
        found: Row = [name, batch, order]
        for training in (True, False):
            calls = {"plain": plain.train(training), "ours": served.train(training)}
            bursts = {who: burst(net, x) for who, net in calls.items()}
            seconds = timing.race(bursts, rounds=2, samples=2, sample_seconds=0)
            found += (
                report.duration(seconds["plain"] / 5),
                f"{seconds['plain'] / seconds['ours']:.2f}×",
            )
        return found

    chosen = itertools.product(("ResNet-18", "ResNet-50"), (16, 128), ("NCHW", "NHWC"))
    header = ["Net", "Batch", "Order", "Plain step", "Speed", "Plain inference", "Speed"]
    return report.table(header, itertools.starmap(row, chosen))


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
            bnserve.torch.convert(
                layer, client, model, local=local, sync=sync, flush_every=float(local)
            )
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


PARTS = {"observations": observations, "nets": nets, "layers": layers, "sync": sync_round}
GPU_PARTS = {"gpu": gpu_nets}
"""These run only when they are named."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS | GPU_PARTS)}"
    )
    parts = [(PARTS | GPU_PARTS)[name] for name in parser.parse_args().parts or PARTS]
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
