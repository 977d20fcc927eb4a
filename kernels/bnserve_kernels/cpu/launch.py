"""Running a job: the one compiled call behind every operation, and Python's side of it."""

import functools
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy import empty, ndarray

from bnserve_kernels import checks
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.jit import memory
from bnserve_kernels.cpu.jit.compile import PointerType, entry, inline, type_of
from bnserve_kernels.cpu.jit.memory import Pointer
from bnserve_kernels.cpu.tiling import Tiling, tiling_of
from bnserve_kernels.cpu.workers import (
    ESTIMATE,
    FINALIZE,
    OPENMP_THREADS,
    SUM,
    WORKERS,
    WRITE,
    run_tasks,
)
from bnserve_kernels.job import MOMENTS, REDUCTIONS, Integers, Job, results_of
from bnserve_kernels.layout import Layout
from bnserve_kernels.machine import get_threads
from bnserve_kernels.results import simplest

PackedTiling: TypeAlias = Annotated[Pointer, PointerType(type_of(Tiling))]
"""A `Tiling`, which Python passes as an int64 array."""
_VALUES, _COUNTS, _PARTIALS = map(Job._fields.index, ("values", "counts", "partials"))


@inline
def run_job(tiling: Tiling, job: Job, workers: Integers, threads: int) -> None:
    """Take every tile through the steps that the job's operation needs."""
    steps = ESTIMATE if job.operation & MOMENTS else 0
    steps |= SUM | FINALIZE if job.operation & REDUCTIONS else 0
    steps |= WRITE if job.operation & ~REDUCTIONS else 0
    # A small call is over in microseconds, and getting the GIL back can take milliseconds.
    thread_state = memory.release_gil() if tiling.shared else 0
    if tiling.slabs == 1:
        run_tasks(workers, threads, tiling, job, steps, tiling.groups)
    else:
        for step in (ESTIMATE, SUM, FINALIZE, WRITE):
            if steps & step:
                slabs = tiling.slabs if step & (SUM | WRITE) else 1
                run_tasks(workers, threads, tiling, job, step, tiling.groups * slabs)
    if tiling.shared:
        memory.take_gil(thread_state)


@entry
def _check_and_run(packed: PackedTiling, job: Job, workers: Integers, threads: int) -> int:
    """Run `job` unless some of its given variances are negative. Return how many are."""
    tiling, negatives = packed[0], 0
    for channel in range(0 if job.operation & MOMENTS else tiling.channels):
        negatives += job.variance[channel] < 0
    if not negatives:
        run_job(tiling, job, workers, threads)
    return negatives


class Launch:
    """Runs one operation on tensors of one layout, with its tiling worked out once."""

    def __init__(self, layout: Layout, operation: int) -> None:
        tiling = tiling_of(layout, operation)
        self.layout, self.channels = layout, layout.channels
        self.values = layout.outer * layout.inner
        is_split = tiling.slabs > 1 and operation & REDUCTIONS
        self.partials = (tiling.slabs, 3, tiling.channels) if is_split else None
        """The shape of `Job.partials`, if the job needs them."""
        self._tiling, self._shared = np.array(tiling, np.int64), tiling.shared
        self._results = [Job._fields.index(name) for name in results_of(operation)]

    def run(self, job: Job) -> list[Any]:
        """Give a job memory for its results, and run it. Return its count, then those results."""
        fields, shape, counts = [*job], self.layout.channel_shape, None
        results: list[Any] = [self.values]
        for field in self._results:
            fields[field] = vector = empty(shape)
            results.append(vector)
        if job.operation & REDUCTIONS:
            counts = None if job.mask is None else empty(shape, np.int64)
            fields[_VALUES], fields[_COUNTS] = self.values, counts
            fields[_PARTIALS] = self.partials and empty(self.partials)
        self.call(tuple(fields))
        if counts is not None:
            results[0] = simplest(counts)
        return results

    def call(self, job: Any) -> None:
        """Run a tuple that has every field of a `Job` filled in."""
        workers, threads = None, 1
        if self._shared and (openmp := OPENMP_THREADS.get()):
            workers, threads = openmp
        elif self._shared:
            threads = get_threads()
            workers = WORKERS.start(threads)
        if _check_and_run(self._tiling, job, workers, threads):
            checks.not_negative("variance", Job(*job).variance)


launch_for = functools.lru_cache(maxsize=4096)(Launch)


def new_output(layout: Layout) -> Array:
    """Allocate y or dx, dense in a layout."""
    if layout.strides is None:
        return empty(layout.shape, layout.dtype)
    return ndarray(layout.shape, layout.dtype, None, 0, layout.strides)
