"""The largest error in y and dx on hard inputs: ours beside PyTorch's, against a wider reference.

python -m benchmarks.accuracy
"""

from collections.abc import Iterator

import numpy as np
import torch

import bnserve_kernels as kernels
from benchmarks import report
from benchmarks.contenders import EPSILON, to_torch
from bnserve_kernels.arrays import BFLOAT16, FLOAT32, FLOAT64, Array, as_array
from testing import reference


def cases() -> Iterator[tuple[str, Array]]:
    noise = np.random.default_rng(0).normal

    def pairs(a: float, b: float, count: int, dtype: object = FLOAT32) -> Array:
        return np.array([a, b] * count, dtype).reshape(-1, 1)

    yield "normal noise", noise(0, 1, (32, 8, 28, 28)).astype(FLOAT32)
    yield "9999 and 10001", pairs(9999, 10001, 4)
    yield "noise + 1e4", noise(1e4, 1, (100000, 8)).astype(FLOAT32)
    yield "noise + 1e4", noise(1e4, 1, (32, 8, 28, 28)).astype(FLOAT32)
    yield "all 1001", np.full((262144, 4), 1001, FLOAT32)
    yield "±1e30", pairs(1e30, -1e30, 2)
    yield "±3.4e38", pairs(3.4e38, -3.4e38, 2)
    yield "±300", pairs(300, -300, 2, np.float16)
    yield "noise + 100", noise(100, 1, (100000, 8)).astype(np.float16)
    yield "1.3047 and 0.8789", np.array([[[1.3047, 0.8789]]], BFLOAT16)
    yield "noise + 100", noise(100, 1, (100000, 8)).astype(BFLOAT16)
    yield "0.1 and 0.3", pairs(0.1, 0.3, 500000, FLOAT64)
    yield "noise + 1e9", noise(1e9, 1, (100000, 8))


def ours(x: Array, dy: Array) -> tuple[Array, Array]:
    result = kernels.forward(x)
    return result.y, kernels.backward(x, dy, result.mean, result.variance).dx


def pytorch(x: Array, dy: Array) -> tuple[Array, Array]:
    leaf = to_torch(x).requires_grad_()
    # Mixed precision, as autocast has it: float32 parameters and statistics beside a half.
    scale = torch.ones(x.shape[1], dtype=torch.promote_types(leaf.dtype, torch.float32))
    y = torch.nn.functional.batch_norm(leaf, None, None, scale, training=True, eps=EPSILON)
    y.backward(to_torch(dy))
    return as_array("y", y), as_array("dx", leaf.grad)


def error(actual: Array, expected: Array) -> str:
    """Relative to the largest expected value, unless that is 0."""
    worst = abs(reference.wide(actual) - expected).max() / (abs(expected).max() or 1)
    return f"{worst:.1e}".replace("e-0", "e-").replace("e+00", "") if worst else "0"


def main() -> None:
    torch.set_num_threads(kernels.get_threads())
    rows = []
    for name, x in cases():
        dy = np.random.default_rng(1).normal(0, 1, x.shape).astype(x.dtype)
        exact = reference.forward(x)
        expected = exact.y, reference.backward(x, dy, exact.mean, exact.variance).dx
        answers = zip(expected, ours(x, dy), pytorch(x, dy), strict=True)
        errors = [error(answer, right) for right, *both in answers for answer in both]
        rows.append([name, x.dtype, x.shape, *errors])
    header = ["x", "dtype", "shape", "y: bnserve", "y: PyTorch", "dx: bnserve", "dx: PyTorch"]
    print(report.table(header, rows), report.hardware("numba", "torch"), sep="\n\n")


if __name__ == "__main__":
    main()
