"""The CUDA kernels against PyTorch with cuDNN, beside a device-to-device copy.

python -m benchmarks.cuda                      every cell
python -m benchmarks.cuda backward 'NHWC float(16|32)'     those that match every pattern
python -m benchmarks.cuda --host               host tensors, against the CPU kernels
"""

import functools
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor as Torch

import bnserve_kernels as kernels
from benchmarks import cells, report, timing
from benchmarks.cells import KIB, MIB, OPERATIONS, Tensor
from benchmarks.kernels import ABOVE_CACHE, Result, summary
from bnserve_kernels.arrays import FLOAT32, FLOATS
from bnserve_kernels.device import DeviceName
from testing.reference import ROUNDINGS

EPSILON = 1e-5
OURS, CUDNN = "bnserve", "cuDNN"
INPUT_SETS = 3
"""Calls take turns among these, so that a large input is never left over in the L2 cache."""
BURST_SECONDS = 0.001
_LARGE = [(64 * MIB, (256, 14, 14)), (256 * MIB, (128, 28, 28)), (1024 * MIB, (64, 112, 112))]

Calls = dict[str, Callable[[], Any]]


class Problem:
    """One set of inputs on the GPU, and each library's quickest public route through it."""

    def __init__(self, tensor: Tensor) -> None:
        dtype, shape = getattr(torch, tensor.dtype.name), tensor.shape
        order = torch.channels_last if tensor.layout == "NHWC" else torch.contiguous_format
        self.x, self.dy = (
            torch.empty(shape, dtype=dtype, device="cuda", memory_format=order).normal_(0.5, 2)
            for _ in range(2)
        )
        self.reduced = [0, *range(2, len(shape))]
        variance, mean = torch.var_mean(self.x.double(), self.reduced, correction=0)
        scale, bias = torch.rand(2, shape[1], device="cuda") + 0.5
        wide = torch.promote_types(dtype, torch.float32)
        self.vectors = [vector.to(wide, copy=True) for vector in (scale, bias, mean, variance)]

    def calls(self) -> dict[str, Calls]:
        """By library, then by operation."""
        return {OURS: self._bnserve(), CUDNN: self._cudnn(), "PyTorch": self._native()}

    def expected(self, operation: str) -> tuple[Torch, Torch]:
        """In float64: (y, dx or the variance; the size of its largest term)."""
        spread = [-1] + [1] * (self.x.ndim - 2)
        scale, bias, mean, variance = (vector.double().view(spread) for vector in self.vectors)
        x = self.x.double()
        if operation in ("moments", "training"):
            mean = x.mean(self.reduced, keepdim=True)
            variance = (x - mean).square().mean(self.reduced, keepdim=True)
        if operation == "moments":
            return variance.flatten(), variance.flatten()
        r = (variance + EPSILON).rsqrt()
        z = (x - mean) * r
        if operation != "backward":
            return z * scale + bias, (z.abs() + 1) * scale + bias
        dy = self.dy.double()
        drift = dy.mean(self.reduced, keepdim=True) + z * (dy * z).mean(self.reduced, keepdim=True)
        return (dy - drift) * r * scale, (dy.abs() + (z.abs() + 1) * 2) * r * scale

    def _bnserve(self) -> Calls:
        x, dy, (scale, bias, mean, variance) = self.x, self.dy, self.vectors
        forward, backward, moments = kernels.forward, kernels.backward, kernels.moments
        return {
            "training": lambda: forward(x, scale=scale, bias=bias, device="cuda").y,
            "backward": lambda: backward(x, dy, mean, variance, scale=scale, device="cuda").dx,
            "inference": lambda: (
                forward(x, mean=mean, variance=variance, scale=scale, bias=bias, device="cuda").y
            ),
            "moments": lambda: moments(x, device="cuda").variance,
        }

    def _cudnn(self) -> Calls:
        """What `nn.BatchNorm2d` reaches, without its Python or autograd."""
        x, dy, (scale, bias, mean, variance) = self.x, self.dy, self.vectors
        _, *saved, reserve, chosen = torch._batch_norm_impl_index(
            x, scale, bias, None, None, True, 0.0, EPSILON, True
        )
        if chosen != 1:  # PyTorch keeps bfloat16, and batches that are too long, from cuDNN.
            return {}
        forward, backward = torch.cudnn_batch_norm, torch.ops.aten.cudnn_batch_norm_backward.default
        return {
            "training": lambda: forward(x, scale, bias, None, None, True, 0.0, EPSILON)[0],
            "backward": lambda: backward(x, dy, scale, None, None, *saved, EPSILON, reserve)[0],
            "inference": lambda: forward(x, scale, bias, mean, variance, False, 0.0, EPSILON)[0],
        }

    def _native(self) -> Calls:
        """PyTorch's own kernels."""
        x, dy, (scale, bias, mean, variance) = self.x, self.dy, self.vectors
        forward, moments = torch.native_batch_norm, torch.batch_norm_update_stats
        backward, wanted = torch.ops.aten.native_batch_norm_backward.default, [True] * 3
        _, *saved = forward(x, scale, bias, None, None, True, 0.0, EPSILON)
        return {
            "training": lambda: forward(x, scale, bias, None, None, True, 0.0, EPSILON)[0],
            "backward": lambda: backward(dy, x, scale, None, None, *saved, True, EPSILON, wanted)[
                0
            ],
            "inference": lambda: forward(x, scale, bias, mean, variance, False, 0.0, EPSILON)[0],
            "moments": lambda: moments(x, None, None, 0.0)[1],
        }


def tensors(seed: int) -> Iterator[Tensor]:
    """The CPU's cells, and larger ones."""
    yield from cells.tensors(seed)
    for dtype, (size, sample), layout in itertools.product(FLOATS, _LARGE, ("NCHW", "NHWC")):
        yield Tensor((math.ceil(size / dtype.itemsize / math.prod(sample)), *sample), layout, dtype)


def check(operation: str, problem: Problem, field: Calls) -> None:
    """Hold every element of our answer to a few roundings, and report a peer that is far off."""
    expected, term = problem.expected(operation)
    for name, call in field.items():
        answer = call()
        if name == OURS:
            answer = _as_torch(answer)
        error = ((answer - expected).abs() / term).max().item()
        if name == OURS:
            # The reference is float64 too, and has roundings of its own.
            allowed = max(ROUNDINGS / 2 * torch.finfo(answer.dtype).eps, 1e-13)
            assert error <= allowed, f"{operation} is off by {error}"
        elif not error <= 0.05:
            print(f"({name} is off by {error:.2g} in the next cell, and is timed all the same)")


def _as_torch(array: Any) -> Torch:
    """`torch.as_tensor` takes any dtype but bfloat16 from another library."""
    if array.dtype.name != "bfloat16":
        return torch.as_tensor(array, device="cuda")
    return torch.as_tensor(array.view("int16"), device="cuda").view(torch.bfloat16)


def race(contenders: dict[str, list[Callable[[], Any]]]) -> dict[str, float]:
    """Seconds for one call in a burst, from the first one's start until the GPU is done."""

    def burst(calls: Sequence[Callable[[], Any]]) -> None:
        for call in calls:
            call()
        torch.cuda.synchronize()

    bursts = {}
    for name, calls in contenders.items():
        burst(calls)
        turns = math.ceil(BURST_SECONDS / timing.seconds_per_call(lambda: burst(calls), 1))  # noqa: B023
        bursts[name] = calls * (2 * turns)
    timed = {name: functools.partial(burst, calls) for name, calls in bursts.items()}
    seconds = timing.race(timed, rounds=2, samples=2, sample_seconds=0)
    return {name: seconds[name] / len(bursts[name]) for name in bursts}


def measure(tensor: Tensor, operations: Sequence[str]) -> Iterator[tuple[Result, Result]]:
    """Against the faster of PyTorch's two routes, and against the one that it takes by default."""
    problems = [Problem(tensor) for _ in range(INPUT_SETS)]
    offers = [problem.calls() for problem in problems]
    copies = [functools.partial(torch.empty_like(p.x).copy_, p.x) for p in problems]
    for operation in operations:
        names = [name for name, calls in offers[0].items() if operation in calls]
        check(operation, problems[0], {name: offers[0][name][operation] for name in names})
        field = {name: [offer[name][operation] for offer in offers] for name in names}
        times = race(field | {"copy": [*copies]})
        ours, copy = times.pop(OURS), times.pop("copy")
        fastest, default = min(times, key=times.__getitem__), next(iter(times))
        best, usual = (
            Result(operation, tensor, ours, p, times[p], copy) for p in (fastest, default)
        )
        yield best, usual


def copy_table(results: Sequence[Result]) -> str:
    """The lowest, median and highest share of the copy's rate among the large tensors."""

    def spread(operation: str, nchw: bool) -> str:
        shares = [
            result.share_of_copy
            for result in results
            if (result.operation, result.tensor.layout == "NCHW") == (operation, nchw)
            and result.tensor.nbytes >= ABOVE_CACHE
        ]
        figures = (min(shares), statistics.median(shares), max(shares)) if shares else ()
        return ", ".join(f"{share:.0%}" for share in figures)

    rows = [[name, spread(name, True), spread(name, False)] for name in OPERATIONS]
    return report.table(["operation", "NCHW", "NHWC and NC"], rows)


def host_table() -> str:
    """Training forward on float32 NumPy arrays, copies both ways included."""
    rows = []
    for size in (4 * KIB * 8**power for power in range(7)):
        x = Tensor((size // KIB, 16, 4, 4), "NCHW", FLOAT32).random(0)
        devices: tuple[DeviceName, ...] = ("cpu", "cuda")
        calls = {name: functools.partial(kernels.forward, x, device=name) for name in devices}
        torch.testing.assert_close(*(call().y for call in calls.values()))
        times = timing.race(dict(calls.items()), rounds=2, samples=2).values()
        rows.append([report.size(size), *map(report.duration, times)])
    return report.table(["tensor", f"CPU, {kernels.get_threads()} threads", "GPU"], rows)


def main() -> None:
    parser = cells.parser(__doc__)
    parser.add_argument("--host", action="store_true")
    arguments = parser.parse_args()
    timing.restart_with_warm_allocator()
    if arguments.host:
        print(host_table())
    else:
        pairs = []
        for tensor in tensors(arguments.seed):
            operations = [
                operation
                for operation in OPERATIONS
                if all(
                    re.search(pattern, f"{operation} {tensor}") for pattern in arguments.patterns
                )
            ]
            for pair in measure(tensor, operations) if operations else ():
                print(pair[0], flush=True)
                pairs.append(pair)
        if not pairs:
            parser.error("no cell matches")
        best, usual = zip(*pairs, strict=True)
        print(f"\nAgainst PyTorch's default: cuDNN wherever it applies\n\n{summary(usual)}")
        print(f"\nAgainst the faster of cuDNN and PyTorch's own kernels\n\n{summary(best)}")
        print(f"\nShare of the copy's rate: lowest, median, highest\n\n{copy_table(best)}")
    card = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"  # type: ignore[no-untyped-call]
    print(f"\n{card}, {report.hardware('numba-cuda', 'torch')}")


if __name__ == "__main__":
    main()
