"""The one compiled call behind every operation."""

from typing import Annotated, TypeAlias

from bnserve_kernels.cpu import system
from bnserve_kernels.cpu.compile import entry, inline, type_of
from bnserve_kernels.cpu.job import MOMENTS, REDUCTIONS, Job
from bnserve_kernels.cpu.memory import Integers, Pointer, PointerType
from bnserve_kernels.cpu.plan import Plan
from bnserve_kernels.cpu.pool import share
from bnserve_kernels.cpu.tiles import GUESS, SETTLE, SUM, WRITE

PackedPlan: TypeAlias = Annotated[Pointer, PointerType(type_of(Plan))]


@inline
def run_job(plan: Plan, job: Job, seats: Integers, threads: int) -> None:
    steps = GUESS if job.operation & MOMENTS else 0
    steps |= SUM | SETTLE if job.operation & REDUCTIONS else 0
    steps |= WRITE if job.operation & ~REDUCTIONS else 0
    # A small call is over in microseconds, and getting the GIL back can take milliseconds.
    thread_state = system.release_gil() if plan.shared else 0
    if plan.slabs == 1:
        share(seats, threads, plan, job, steps, plan.groups)
    else:
        for step in (GUESS, SUM, SETTLE, WRITE):
            if steps & step:
                slabs = plan.slabs if step & (SUM | WRITE) else 1
                share(seats, threads, plan, job, step, plan.groups * slabs)
    if plan.shared:
        system.take_gil(thread_state)


@entry
def launch(packed: PackedPlan, job: Job, seats: Integers, threads: int) -> int:
    """Run `job`, unless it gives negative variances. Returns how many it gives."""
    plan, negatives = packed[0], 0
    for channel in range(0 if job.operation & MOMENTS else plan.channels):
        negatives += job.variance[channel] < 0
    if not negatives:
        run_job(plan, job, seats, threads)
    return negatives
