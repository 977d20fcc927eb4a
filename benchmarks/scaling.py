"""How the CPU kernels' cost depends on size, shape, options and values, and their time to start.

python -m benchmarks.scaling [size shape options denormals start]
"""

import functools
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def option_steps(tensor: Tensor) -> dict[str, Callable[[], object]]:
    """A training forward and its backward that allocate their outputs: plain, and each option."""
    x, dy = tensor.random(0), tensor.random(1)
    scale, own = np.ones(tensor.shape[1]), kernels.moments(x)
    but_batch = tuple(range(1, x.ndim))
    if tensor.layout == "NHWC":  # The kept axes must be in memory order to be read in place.
        views = x.transpose(0, 2, 3, 1), dy.transpose(0, 2, 3, 1)
    else:
        views = x, dy

    def run(x: Array, dy: Array, **options: Any) -> object:
        result = kernels.forward(x, **options)
        return kernels.backward(x, dy, result.mean, result.variance, **options)

    def given(**options: Any) -> object:
        kernels.forward(x, **options)
        return kernels.backward(x, dy, training=False, **options)

    plain = functools.partial(run, x, dy, scale=scale)
    return {
        "plain": plain,
        "out=": functools.partial(plain, axes=(1,), out=np.empty_like(x)),
        "given statistics": functools.partial(
            given, mean=own.mean, variance=own.variance, scale=scale
        ),
        "float32 scale": functools.partial(plain, scale=scale.astype(np.float32)),
        "uint8": functools.partial(run, (abs(x) * 20).astype(np.uint8), dy, scale=scale),
        "mask": functools.partial(plain, mask=x > 0),
        "per activation": functools.partial(
            run, *views, axes=but_batch, scale=np.ones(views[0].shape[1:])
        ),
    }


def options() -> str:
    rows = []
    for dims in ((16, 4, 4, 4), (32, 32, 14, 14), (32, 512, 7, 7), (128, 64, 28, 28)):
        for layout in ("NCHW", "NHWC"):
            tensor = Tensor(dims, layout, FLOAT32)
            times = timing.race(option_steps(tensor), rounds=9)
            plain = times.pop("plain")
            ratios = [f"{seconds / plain:.2f}×" for seconds in times.values()]
            rows.append([tensor, report.size(tensor.nbytes), report.duration(plain), *ratios])
    return report.table(["x", "size", "plain step", *times], rows)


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
    checks = {check.__name__: check for check in (size, shape, options, denormals, start)}
    for name in sys.argv[1:] or checks:
        print(checks[name](), end="\n\n", flush=True)
    print(report.hardware("numba"))


if __name__ == "__main__":
    main()
