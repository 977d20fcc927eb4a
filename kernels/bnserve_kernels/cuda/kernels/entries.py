"""The entry point of every kernel.

A variant's entry point only hands its constants to the shared code. Numba therefore types that
code once, and the optimizer specializes it for each variant.
"""

from typing import Any

from bnserve_kernels.cuda.arguments import (
    COPY_RANK,
    Entry,
    Schedule,
    Statistics,
    Strided,
    Tensors,
    Tiling,
    Variant,
    Walk,
)
from bnserve_kernels.cuda.kernels import copy, schedule


def _blank(group: Any) -> Any:
    return group(*(kind() for kind in group.__annotations__.values()))


def entry(variant: Variant | None, threads: int) -> Entry:
    """A variant's kernel, or without one the strided copy."""
    return _copy(threads) if variant is None else _batchnorm(variant)


def _batchnorm(variant: Variant) -> Entry:
    def batchnorm(
        tiling: Tiling,
        reading: Walk,
        writing: Walk,
        order: Schedule,
        tensors: Tensors,
        statistics: Statistics,
    ) -> None:
        schedule.run(variant, tiling, reading, writing, order, tensors, statistics)

    example = tuple(map(_blank, (Tiling, Walk, Walk, Schedule, Tensors, Statistics)))
    return Entry("-".join(map(str, variant)), batchnorm, example, variant.threads, variant.blocks)


def _copy(threads: int) -> Entry:
    def strided_copy(shape: tuple[int, ...], source: Strided, target: Strided) -> None:
        copy.run(threads, shape, source, target)

    axes = (0,) * COPY_RANK
    return Entry("copy", strided_copy, (axes, Strided(0, 0, axes), Strided(0, 0, axes)), threads, 1)
