"""The `Device` protocol on NumPy arrays."""

from typing import Any

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels import layout as layouts
from bnserve_kernels.arrays import Array, DType, Shape, TensorLike, as_array
from bnserve_kernels.cpu import fastpath
from bnserve_kernels.cpu.launch import launch_for, new_output
from bnserve_kernels.cpu.workers import WORKERS
from bnserve_kernels.job import Job
from bnserve_kernels.layout import Layout, Order
from bnserve_kernels.machine import get_threads


class Cpu:
    fastpath = fastpath
    adopt = staticmethod(as_array)
    vector = staticmethod(checks.vector)
    deliver = staticmethod(layouts.delivered)

    def warm(self) -> None:
        WORKERS.start(get_threads())

    def holding(self, x: Array) -> "Cpu":
        return self

    def arrange(self, buffer: Array, shape: Shape, dtype: DType, order: Order) -> Array:
        whole = buffer if buffer.shape == shape else np.broadcast_to(buffer, shape)
        return layouts.arranged(whole, dtype, order)

    def output(self, layout: Layout, out: TensorLike | None, *inputs: Array) -> Array:
        if out is not None:
            array = checks.out(out, layout.shape, layout.result_dtype)
            if layouts.fits(array, layout.dtype, layout.order) and all(
                _same_or_apart(array, other) for other in inputs
            ):
                return array
        return new_output(layout)

    def run(self, layout: Layout, job: Job) -> list[Any]:
        return launch_for(layout, job.operation).run(job)


def _same_or_apart(out: Array, other: Array) -> bool:
    """Say whether `out` is safe beside an input. Kernels read each element before writing it."""
    apart = out is other or not np.may_share_memory(out, other)
    return apart or out.ctypes.data == other.ctypes.data
