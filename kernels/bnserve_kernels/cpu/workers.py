"""The threads that run a job's tiles, without ever holding the GIL.

The threads share one int64 array, `workers`, in which each has a slot. Slot 0 is the caller's. A
thread starts with an even, contiguous share of the tasks, so that a core meets the same memory in
both passes. Whoever runs out steals from the others, so the caller never waits for a worker to
wake. One caller has the workers at a time; the rest work alone until they are free.
"""

import functools
import os
import threading
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numba import types

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.affine import write_tile
from bnserve_kernels.cpu.jit import memory
from bnserve_kernels.cpu.jit.compile import callback, entry, inline, native, type_of
from bnserve_kernels.cpu.reduce import TABLE_SIZE, estimate_means, finalize, sum_slab
from bnserve_kernels.cpu.tiling import JobRef, TilingRef, tile_at
from bnserve_kernels.job import MOMENTS, REDUCTIONS, Integers, Job
from bnserve_kernels.machine import MAX_THREADS, get_threads

ESTIMATE, SUM, FINALIZE, WRITE = 1, 2, 4, 8
"""A tile's steps: estimate the means to sum about, sum, find the per-channel results, write."""
_MOST_SUMS = 3
"""The first sums give a mean, the second its last digits, and the third a variance about that."""

OPENMP_THREADS = ContextVar[tuple[Array, int] | None]("openmp_threads", default=None)
"""The `workers` and thread count that a caller has set, to be used in place of our own."""

_SPIN_NANOSECONDS = 50_000
"""Long enough to bridge two calls in a row, and short enough to leave the core to other threads."""

# The words of a slot, which has cache lines of its own. The current `_Tasks` follow the last slot.
_STATE, _TAKEN, _LOCK, _SLOT = 0, 1, 2, 16
_OPENMP_PARALLEL, _OPENMP_CALLBACK, _OPENMP_THREAD_NUM = 8, 9, 10
"""Words of slot 0, which are set where the workers are OpenMP threads."""
_TASKS, _JOB_WORDS = MAX_THREADS * _SLOT, len(Job._fields)
_IDLE, _ASLEEP, _INVITED, _BUSY = range(4)


class _Tasks(NamedTuple):
    """Tiles to take through `steps`. Tasks count the groups of slab 0, of slab 1, and so on."""

    tiling: TilingRef
    job: JobRef
    steps: int
    misses: Integers
    """Counts the channels that are to be summed again."""
    start: int
    stop: int
    threads: int


_tasks_memory = memory.stack(type_of(_Tasks), 1)
_counter = memory.stack(types.int64, 1)
_table = memory.stack(types.float64, TABLE_SIZE)
"""Holds a tile's sums, and then its terms."""


@native
def _run_tile(tiling: TilingRef, job: JobRef, steps: int, misses: Integers, task: int) -> None:
    tile, table = tile_at(tiling, task % tiling.groups, task // tiling.groups), _table()
    if steps & ESTIMATE:
        estimate_means(tiling, job, tile, table)
    for _ in range(_MOST_SUMS):
        if steps & SUM:
            sum_slab(tiling, job, tile, table)
        if not (steps & FINALIZE and finalize(tiling, job, tile, table)):
            break
        if not steps & SUM:
            memory.atomic_add(misses, 1)
            break
    if steps & WRITE:
        write_tile(tiling, job, tile, table)


@inline
def _tasks_in(workers: Integers) -> Integers:
    return memory.pointer_to(_tasks_memory(), workers + _TASKS)


@native
def _take_tasks(workers: Integers, own: int) -> None:
    """Run the tasks of slot `own`, and then steal from the other slots."""
    tiling, job, steps, misses, start, stop, threads = _tasks_in(workers)[0]
    # Each line comes from another core, which may be far away, so they are all asked for at once.
    for line in range(0, 8 * _JOB_WORDS + memory.LINE, memory.LINE):
        memory.prefetch(memory.pointer_to(np.uint8, job) + line)
    # A second pass starts with what the first left in the cache.
    backwards = steps == WRITE and job.operation & REDUCTIONS != 0
    for turn in range(threads):
        slot = (own + turn) % threads
        first = start + (stop - start) * slot // threads
        tasks = start + (stop - start) * (slot + 1) // threads - first
        for _ in range(tasks):
            taken = memory.atomic_add(workers + slot * _SLOT + _TAKEN, 1)
            if taken >= tasks:
                break
            task = first + (tasks - 1 - taken if backwards else taken)
            _run_tile(tiling, job, steps, misses, task)


@inline
def _run_in_parallel(workers: Integers, tasks: _Tasks) -> None:
    """Publish `tasks` to the workers, work on them too, and wait for those who joined in."""
    _tasks_in(workers)[0] = tasks
    for slot in range(tasks.threads):
        workers[slot * _SLOT + _TAKEN] = 0
    if workers[_OPENMP_PARALLEL]:
        memory.call_at(workers[_OPENMP_PARALLEL], workers[_OPENMP_CALLBACK], workers, 0, 0)
        return
    for slot in range(_SLOT, tasks.threads * _SLOT, _SLOT):
        if memory.atomic_exchange(workers + slot + _STATE, _INVITED) == _ASLEEP:
            memory.release(workers[slot + _LOCK])
    _take_tasks(workers, 0)
    for slot in range(_SLOT, tasks.threads * _SLOT, _SLOT):
        state, spin_until = workers + slot + _STATE, memory.nanoseconds() + _SPIN_NANOSECONDS
        if not memory.compare_exchange(state, _INVITED, _IDLE):
            while memory.atomic_load(state) == _BUSY:
                if memory.nanoseconds() > spin_until:
                    memory.yield_cpu()


@native
def _run_steps(tiling: TilingRef, job: JobRef, workers: Integers, threads: int, steps: int) -> int:
    """Take every tile through `steps`, on up to `threads` threads. Return whether any missed."""
    tasks, misses = tiling.groups * (tiling.slabs if steps & (SUM | WRITE) else 1), _counter()
    misses[0] = 0
    for task in range(tasks if steps else 0):
        useful = min(threads, tasks - task)
        if useful > 1 and memory.compare_exchange(workers + _STATE, _IDLE, _BUSY):
            _run_in_parallel(workers, _Tasks(tiling, job, steps, misses, task, tasks, useful))
            memory.atomic_exchange(workers + _STATE, _IDLE)
            break
        _run_tile(tiling, job, steps, misses, task)
    return int(misses[0])


@native
def run_job(tiling: TilingRef, job: JobRef, workers: Integers, threads: int) -> None:
    """Take every tile through the steps that the job's operation needs."""
    steps = ESTIMATE if job.operation & MOMENTS else 0
    steps |= SUM | FINALIZE if job.operation & REDUCTIONS else 0
    steps |= WRITE if job.operation & ~REDUCTIONS else 0
    # A small call is over in microseconds, and getting the GIL back can take milliseconds.
    thread_state = memory.release_gil() if tiling.shared else 0
    if tiling.slabs == 1:
        _run_steps(tiling, job, workers, threads, steps)
    else:
        _run_steps(tiling, job, workers, threads if tiling.sample else 1, steps & ESTIMATE)
        for _ in range(_MOST_SUMS):
            _run_steps(tiling, job, workers, threads, steps & SUM)
            if not _run_steps(tiling, job, workers, threads, steps & FINALIZE):
                break
        _run_steps(tiling, job, workers, threads, steps & WRITE)
    if thread_state:
        memory.take_gil(thread_state)


@entry
def _run_worker(workers: Integers, slot: int) -> None:
    """Run a worker thread for ever: spin, then sleep, until a caller invites it."""
    state, lock = workers + slot * _SLOT + _STATE, memory.new_lock()
    workers[slot * _SLOT + _LOCK] = lock
    memory.acquire(lock, 1)
    memory.release_gil()
    while True:
        spin_until = memory.nanoseconds() + _SPIN_NANOSECONDS
        while memory.atomic_load(state) == _IDLE and memory.nanoseconds() < spin_until:
            pass
        memory.prefetch(workers + _TASKS)
        if memory.compare_exchange(state, _INVITED, _BUSY):
            _take_tasks(workers, slot)
            memory.atomic_exchange(state, _IDLE)
        elif memory.nanoseconds() >= spin_until and memory.compare_exchange(state, _IDLE, _ASLEEP):
            memory.acquire(lock, 1)


def _new_workers() -> Array:
    words = np.zeros(_TASKS + 2 * _SLOT, np.int64)
    return words[-words.ctypes.data // 8 % _SLOT :]


def _join_openmp(workers: Integers) -> None:
    # Each thread starts on the part of a tensor that the caller's own operators give it, and that
    # is in its cache. In the order of arrival, a MobileNet's inference took a tenth longer.
    _take_tasks(workers, memory.call_at(workers[_OPENMP_THREAD_NUM]))


@functools.cache
def _openmp_callback() -> int:
    return callback(_join_openmp)


def openmp_workers(parallel: int, thread_number: int) -> Array:
    """Return `workers` that are a caller's OpenMP threads.

    The arguments are the addresses of `GOMP_parallel` and `omp_get_thread_num`. Such threads spin
    between their own parallel regions, so ours would have to fight them for the cores.
    """
    workers = _new_workers()
    workers[_OPENMP_PARALLEL], workers[_OPENMP_CALLBACK] = parallel, _openmp_callback()
    workers[_OPENMP_THREAD_NUM] = thread_number
    return workers


class _Workers:
    """Our own threads, which start when first wanted, and again in a forked child."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._shared = _new_workers()
        self._threads = 1
        self._growing = threading.Lock()

    def start(self, threads: int) -> Array:
        """Make sure that there are `threads`, the caller included, and return their `workers`."""
        if threads > self._threads:
            with self._growing:
                for slot in range(self._threads, threads):
                    name, args = f"bnserve-kernels-{slot}", (self._shared, slot)
                    threading.Thread(target=_run_worker, name=name, args=args, daemon=True).start()
                    self._threads += 1
        return self._shared


WORKERS = _Workers()


def current_workers() -> tuple[Array, int]:
    """Return the `workers` for a call from this thread, and their number."""
    if openmp := OPENMP_THREADS.get():
        return openmp
    threads = get_threads()
    return WORKERS.start(threads), threads
