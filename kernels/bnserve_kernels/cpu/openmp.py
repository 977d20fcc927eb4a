"""Running the kernels on a caller's OpenMP threads.

Those spin between their own parallel regions, so workers of ours would have to fight them for the
cores. Only the PyTorch layers need this, so it compiles apart.
"""

import numba

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import system
from bnserve_kernels.cpu.compile import type_of
from bnserve_kernels.cpu.memory import Integers
from bnserve_kernels.cpu.pool import TEAM_MEMBER, TEAM_NUMBER, TEAM_START, new_seats, take_tasks


def _join(seats: Integers) -> None:
    # Each thread starts on the part of a tensor that the caller's own operators give it, and that
    # is in its cache. In the order of arrival, a MobileNet's inference took a tenth longer.
    take_tasks(seats, system.call_at(seats[TEAM_NUMBER]))


_MEMBER = numba.cfunc(numba.void(type_of(Integers)))(_join)


def seats_for(parallel: int, thread_number: int) -> Array:
    """Seats to lend, given the addresses of `GOMP_parallel` and `omp_get_thread_num`."""
    seats = new_seats()
    seats[TEAM_START], seats[TEAM_MEMBER] = parallel, _MEMBER.address
    seats[TEAM_NUMBER] = thread_number
    return seats
