"""The entry point of every kernel.

A variant's entry point only hands its constants to the shared code. Numba therefore types that
code once, and the optimizer specializes it for each variant.
"""

from bnserve_kernels.cuda.arguments import (
    BATCHNORM_GROUPS,
    COPY_GROUPS,
    F64,
    Axis,
    Copy,
    Entry,
    Schedule,
    Statistics,
    Tensors,
    Tiling,
    Variant,
    Walk,
)
from bnserve_kernels.cuda.kernels import schedule
from bnserve_kernels.cuda.target import gpu


def entry(variant: Variant | None, threads: int) -> Entry:
    """Return a variant's kernel, or without a variant the strided copy."""

    def strided_copy(ends: Copy, a: Axis, b: Axis, c: Axis, d: Axis, e: Axis) -> None:
        _copy(threads, ends, (a, b, c, d, e))

    if variant is None:
        return Entry("copy", strided_copy, COPY_GROUPS, threads, 1)

    def batchnorm(
        tiling: Tiling,
        reading: Walk,
        writing: Walk,
        order: Schedule,
        tensors: Tensors,
        statistics: Statistics,
    ) -> None:
        schedule.run(variant, tiling, reading, writing, order, tensors, statistics)

    return Entry("-".join(map(str, variant)), batchnorm, BATCHNORM_GROUPS, threads, variant.blocks)


@gpu.function
def _copy(threads: int, ends: Copy, axes: tuple[Axis, ...]) -> None:
    """Copy one element in each thread, between any strides and dtypes. Fast axes come first."""
    rest, source, target = gpu.block() * threads + gpu.thread(), ends.source, ends.target
    for axis in axes:
        if axis.size > 1:
            rest, index = gpu.divide(rest, axis.size)
            source, target = source + index * axis.read, target + index * axis.write
    gpu.await_previous_kernel()
    if rest:
        return
    bits, kind = gpu.load_bits(source), ends.source_kind
    value = gpu.as_float(bits, kind) if kind <= F64 else gpu.as_integer(bits, kind)
    gpu.store(target, ends.target_kind, value)
