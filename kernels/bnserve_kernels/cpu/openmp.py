"""Running the kernels on a caller's OpenMP threads.

Those spin between their own parallel regions, so workers of ours would have to fight them for the
cores. Only the PyTorch layers need this, so it compiles apart.
"""

import numba

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import system
from bnserve_kernels.cpu.compile import type_of
from bnserve_kernels.cpu.memory import Integers
from bnserve_kernels.cpu.pool import TEAM_JOINED, TEAM_MEMBER, TEAM_START, new_seats, take_tasks


def _join(seats: Integers) -> None:
    take_tasks(seats, system.add(seats + TEAM_JOINED, 1))


_MEMBER = numba.cfunc(numba.void(type_of(Integers)))(_join)


def seats_for(parallel: int) -> Array:
    """Seats to lend, given the address of the OpenMP runtime's `GOMP_parallel`."""
    seats = new_seats()
    seats[TEAM_START], seats[TEAM_MEMBER] = parallel, _MEMBER.address
    return seats
