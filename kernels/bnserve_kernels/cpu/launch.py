"""Running a job: the one compiled call behind every operation, and Python's side of it."""

import functools
from typing import Any, cast

import numpy as np
from numpy import empty, ndarray

from bnserve_kernels import checks
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.jit import memory
from bnserve_kernels.cpu.jit.compile import entry, native
from bnserve_kernels.cpu.tiling import JobRef, TilingRef, tiling_of
from bnserve_kernels.cpu.workers import current_workers, run_job
from bnserve_kernels.job import MOMENTS, REDUCTIONS, Integers, Job, results_of
from bnserve_kernels.layout import Layout
from bnserve_kernels.results import simplest

_VALUES, _COUNTS, _PARTIALS = map(Job._fields.index, ("values", "counts", "partials"))


@native
def check_and_run(tiling: TilingRef, job: JobRef, workers: Integers, threads: int) -> int:
    """Run `job` unless some of its given variances are negative. Return how many are."""
    variances, negatives = job.variance, 0
    for channel in range(0 if job.operation & MOMENTS else tiling.channels):
        negatives += variances[channel] < 0
    if not negatives:
        run_job(tiling, job, workers, threads)
    return negatives


@entry
def _launch(tiling: TilingRef, job: Job, workers: Integers, threads: int) -> int:
    return check_and_run(tiling, memory.reference(job), workers, threads)


class Launch:
    """Runs one operation on tensors of one layout, with its tiling worked out once."""

    def __init__(self, layout: Layout, operation: int) -> None:
        tiling = tiling_of(layout, operation)
        self._layout, self._tiling, self._shared = layout, np.array(tiling, np.int64), tiling.shared
        self._partials = (tiling.slabs, 3, tiling.channels) if tiling.slabs > 1 else None
        self._results = [Job._fields.index(name) for name in results_of(operation)]

    def run(self, job: Job) -> list[Any]:
        """Give a job memory for its results, and run it. Return its count, then those results."""
        fields, layout, counts = [*job], self._layout, None
        results: list[Any] = [layout.outer * layout.inner]
        for field in self._results:
            fields[field] = vector = empty(layout.channel_shape)
            results.append(vector)
        if job.operation & REDUCTIONS:
            counts = None if job.mask is None else empty(layout.channel_shape, np.int64)
            fields[_VALUES], fields[_COUNTS] = results[0], counts
            fields[_PARTIALS] = self._partials and empty(self._partials)
        workers, threads = current_workers() if self._shared else (None, 1)
        if _launch(self._tiling, cast(Job, tuple(fields)), workers, threads):
            checks.not_negative("variance", job.variance)
        if counts is not None:
            results[0] = simplest(counts)
        return results


launch_for = functools.lru_cache(maxsize=4096)(Launch)


def new_output(layout: Layout) -> Array:
    """Allocate y or dx, dense in a layout."""
    if layout.strides is None:
        return empty(layout.shape, layout.dtype)
    return ndarray(layout.shape, layout.dtype, None, 0, layout.strides)
