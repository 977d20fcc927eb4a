"""A quick comparison of the GPU with the CPU, for a server to run before it serves."""

import numpy as np

from bnserve_kernels.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, Shape
from bnserve_kernels.batchnorm import backward, forward
from bnserve_kernels.device import DeviceName
from bnserve_kernels.errors import FailedPrecondition

_TOLERANCES = {FLOAT16: 4e-3, BFLOAT16: 3e-2, FLOAT32: 5e-7, FLOAT64: 1e-12}
"""Of a result's largest value."""


def compare_with_cpu(threads: int) -> None:
    """Compare planes and strips, whole and ragged, on one block of `threads` and on several."""
    for shape, dtype, masked in (
        ((20, 2, 4 * threads), FLOAT32, False),
        ((20 * threads, 8), BFLOAT16, False),
        ((5, 3, 7), FLOAT16, True),
        ((33, 3), FLOAT64, False),
    ):
        actual, expected = (_step(device, shape, dtype, masked) for device in ("cuda", "cpu"))
        for name, values in expected.items():
            tolerance, values = _TOLERANCES[values.dtype], values.astype(FLOAT64)
            error = np.abs(actual[name].astype(FLOAT64) - values).max()
            if not error <= tolerance * np.abs(values).max():
                raise FailedPrecondition(
                    f"the GPU's {name} differs from the CPU's by {error:.3g}, "
                    f"for {dtype} of shape {shape}",
                    "GPU_CHECK_FAILED",
                )


def _step(device: DeviceName, shape: Shape, dtype: DType, masked: bool) -> dict[str, Array]:
    random = np.random.default_rng(0)
    x, dy = random.normal(1.0, 2.0, (2, *shape)).astype(dtype)
    scale, bias = random.normal(size=(2, shape[1]))
    mask = random.random(shape) < 0.8 if masked else None
    result = forward(x, scale=scale, bias=bias, mask=mask, device=device)
    mean, variance = result.mean, result.variance
    grads = backward(x, dy, mean, variance, scale=scale, mask=mask, device=device)
    statistics = {"mean": mean, "variance": variance, "dscale": grads.dscale, "dbias": grads.dbias}
    return {"y": result.y, "dx": grads.dx, **statistics}
