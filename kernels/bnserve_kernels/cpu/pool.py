"""The threads that help a caller with its tiles, without ever holding the GIL.

Each thread has a seat, and seat 0 is the caller's. A seat starts with an even, contiguous share of
the tasks, so that a core meets the same memory in both passes. Whoever runs out takes from the
others, so the caller never waits for a worker to wake. One caller has the workers at a time; the
rest work alone until they are free.
"""

import os
import threading
from typing import NamedTuple

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import system
from bnserve_kernels.cpu.compile import entry, inline, native, type_of
from bnserve_kernels.cpu.job import REDUCTIONS, Job
from bnserve_kernels.cpu.memory import Integers, pointer_to, stack
from bnserve_kernels.cpu.plan import Plan
from bnserve_kernels.cpu.tiles import WRITE, work_on
from bnserve_kernels.threads import MAX_THREADS

_SPIN_NANOSECONDS = 50_000
"""Long enough to bridge two calls in a row, and short enough to leave the core to other threads."""

# The words of a seat, which has cache lines of its own. The offer follows the last seat.
_STATE, _LOCK, _TAKEN, _SEAT = 0, 1, 16, 32
TEAM_START, TEAM_MEMBER, TEAM_NUMBER = 2, 3, 4
"""Words of the first seat, where the workers are an OpenMP team: see `openmp`."""
_OFFER = MAX_THREADS * _SEAT
_IDLE, _ASLEEP, _INVITED, _BUSY = range(4)


class _Offer(NamedTuple):
    plan: Plan
    job: Job
    steps: int
    start: int
    stop: int
    threads: int


_offer_memory = stack(type_of(_Offer), 1)


@inline
def _offer_in(seats: Integers) -> Integers:
    return pointer_to(_offer_memory(), seats + _OFFER)


@native
def take_tasks(seats: Integers, own: int) -> None:
    plan, job, steps, start, stop, threads = _offer_in(seats)[0]
    # A second pass starts with what the first left in the cache.
    backwards = steps == WRITE and job.operation & REDUCTIONS != 0
    for turn in range(threads):
        seat = (own + turn) % threads
        first = start + (stop - start) * seat // threads
        tasks = start + (stop - start) * (seat + 1) // threads - first
        for _ in range(tasks):
            taken = system.add(seats + seat * _SEAT + _TAKEN, 1)
            if taken >= tasks:
                break
            work_on(plan, job, steps, first + (tasks - 1 - taken if backwards else taken))


@inline
def _lead(seats: Integers, offer: _Offer) -> None:
    _offer_in(seats)[0] = offer
    for seat in range(offer.threads):
        seats[seat * _SEAT + _TAKEN] = 0
    if seats[TEAM_START]:
        system.call_at(seats[TEAM_START], seats[TEAM_MEMBER], seats, 0, 0)
        return
    for seat in range(_SEAT, offer.threads * _SEAT, _SEAT):
        if system.swap(seats + seat + _STATE, _INVITED) == _ASLEEP:
            system.release(seats[seat + _LOCK])
    take_tasks(seats, 0)
    for seat in range(_SEAT, offer.threads * _SEAT, _SEAT):
        state, patience = seats + seat + _STATE, system.nanoseconds() + _SPIN_NANOSECONDS
        if not system.change(state, _INVITED, _IDLE):
            while system.peek(state) == _BUSY:
                if system.nanoseconds() > patience:
                    system.yield_cpu()


@native
def share(seats: Integers, threads: int, plan: Plan, job: Job, steps: int, tasks: int) -> None:
    """Run `tasks` tasks to their end, on up to `threads` threads."""
    for task in range(tasks):
        useful = min(threads, tasks - task)
        if useful > 1 and system.change(seats + _STATE, _IDLE, _BUSY):
            _lead(seats, _Offer(plan, job, steps, task, tasks, useful))
            system.swap(seats + _STATE, _IDLE)
            return
        work_on(plan, job, steps, task)


@entry
def _serve(seats: Integers, seat: int) -> None:
    state, lock = seats + seat * _SEAT + _STATE, system.new_lock()
    seats[seat * _SEAT + _LOCK] = lock
    system.acquire(lock, 1)
    system.release_gil()
    while True:
        bedtime = system.nanoseconds() + _SPIN_NANOSECONDS
        while system.peek(state) == _IDLE and system.nanoseconds() < bedtime:
            pass
        if system.change(state, _INVITED, _BUSY):
            take_tasks(seats, seat)
            system.swap(state, _IDLE)
        elif system.nanoseconds() >= bedtime and system.change(state, _IDLE, _ASLEEP):
            system.acquire(lock, 1)


def new_seats() -> Array:
    return np.zeros(_OFFER + 64, np.int64)


class Pool:
    """Workers start when first wanted, and again in a forked child. They end with the process."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._seats = new_seats()
        self._threads = 1
        self._growing = threading.Lock()

    def seats(self, threads: int) -> Array:
        if threads > self._threads:
            with self._growing:
                while self._threads < threads:
                    name, arguments = (
                        f"bnserve-kernels-{self._threads}",
                        (self._seats, self._threads),
                    )
                    threading.Thread(target=_serve, name=name, args=arguments, daemon=True).start()
                    self._threads += 1
        return self._seats
