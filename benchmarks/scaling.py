"""How the CPU kernels' cost depends on size, shape and values, and how long they take to start.

python -m benchmarks.scaling [size shape denormals start]
"""

import functools
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

import bnserve_kernels as kernels
from benchmarks import report, timing
from benchmarks.cells import MIB, Tensor
from bnserve_kernels.arrays import FLOAT32, Array, Shape
from testing.servers import ServerProcess


def step(x: Array, out: Array, **options: object) -> Callable[[], object]:
    """A training forward and its backward, with `out` as y, dy and dx."""

    def run() -> object:
        result = kernels.forward(x, out=out, **options)
        return kernels.backward(x, out, result.mean, result.variance, out=out, **options)

    return run


def random(shape: Shape, layout: str = "NCHW") -> tuple[Array, Array]:
    x = Tensor(shape, layout, FLOAT32).random(0)
    return x, np.empty_like(x)


def size() -> str:
    rows = []
    for mebibytes in (128, 256, 512, 1024):
        row = [report.size(mebibytes * MIB)]
        for layout in ("NCHW", "NHWC"):
            call = step(*random((4 * mebibytes, 64, 32, 32), layout))
            seconds = timing.race({layout: call})[layout]
            tracemalloc.start()
            call()
            extra = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            row += [report.duration(seconds / mebibytes), report.size(extra)]
        rows.append(row)
    header = ["x", "NCHW step, per MiB", "extra memory", "NHWC step, per MiB", "extra memory"]
    return report.table(header, rows)


def shape() -> str:
    calls = {str(dims): step(*random(dims)) for dims in ((125000, 50), (50, 50, 50, 50))}
    x, out = random((50, 50, 50, 50))
    calls["the same, masked"] = step(x, out, mask=x > 0)
    calls["the same, per activation"] = step(x, out, axes=(1, 2, 3))
    times = timing.race(calls, rounds=9)
    return report.table(["x", "step"], [(name, report.duration(t)) for name, t in times.items()])


def denormals() -> str:
    rows = []
    for layout in ("NCHW", "NHWC"):
        x, zeros = random((8, 64, 28, 28), layout)[0], np.zeros(64)
        calls = {
            name: functools.partial(
                kernels.forward, x, mean=zeros, variance=zeros + variance, scale=zeros + scale
            )
            for name, variance, scale in (("ordinary", 1.0, 1.0), ("denormal", 6e-45, 1e-43))
        }
        rows.append([layout, *map(report.duration, timing.race(calls, rounds=9).values())])
    return report.table(["inference", "ordinary channels", "denormal variance and scale"], rows)


def start() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "filled"):
            began = time.perf_counter()
            with ServerProcess(Path(folder, cache), env={"NUMBA_CACHE_DIR": folder}, device="cpu"):
                rows.append([cache, report.duration(time.perf_counter() - began)])
    return report.table(["compile cache", "until SERVING"], rows)


def main() -> None:
    timing.restart_with_warm_allocator()
    checks = {check.__name__: check for check in (size, shape, denormals, start)}
    for name in sys.argv[1:] or checks:
        print(checks[name](), end="\n\n", flush=True)
    print(report.hardware("numba"))


if __name__ == "__main__":
    main()
