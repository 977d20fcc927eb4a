"""The entry point of every kernel.

A variant's entry point only hands its constants to the shared code. Numba therefore types that
code once, and the optimizer specializes it for each variant.
"""

from bnserve_kernels.cuda.arguments import (
    BATCHNORM_GROUPS,
    COPY_GROUPS,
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
from bnserve_kernels.cuda.kernels import copy, schedule


def entry(variant: Variant | None, threads: int) -> Entry:
    """A variant's kernel, or without one the strided copy."""

    def strided_copy(ends: Copy, a: Axis, b: Axis, c: Axis, d: Axis, e: Axis) -> None:
        copy.run(threads, ends, (a, b, c, d, e))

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
