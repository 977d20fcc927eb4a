"""Python's side of `launch`: what is worked out once for a layout, and the call itself."""

import functools

import numpy as np
from numpy import empty, ndarray

from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, Vector
from bnserve_kernels.cpu.job import REDUCTIONS
from bnserve_kernels.cpu.launch import launch
from bnserve_kernels.cpu.planning import plan_of
from bnserve_kernels.cpu.pool import Pool
from bnserve_kernels.layout import Layout
from bnserve_kernels.results import Count, simplest
from bnserve_kernels.threads import LENT, get_threads

POOL = Pool()


class Call:
    """One operation on tensors of one layout."""

    __slots__ = ("_operation", "_partials", "_plan", "_shared", "_values", "layout")

    def __init__(self, layout: Layout, operation: int) -> None:
        plan = plan_of(layout, operation)
        self.layout, self._operation, self._values = layout, operation, layout.outer * layout.inner
        self._plan, self._shared = np.array(plan, np.int64), plan.shared
        split = plan.slabs > 1 and operation & REDUCTIONS
        self._partials = (plan.slabs, 3, plan.channels) if split else None

    def run(
        self,
        x: Array,
        dy: Array | None,
        mask: Array | None,
        out: Array | None,
        mean: Vector,
        variance: Vector,
        scale: Vector | None = None,
        bias: Vector | None = None,
        epsilon: float = 0.0,
        epsilon_outside: bool = False,
        inv_std: Vector | None = None,
        dscale: Vector | None = None,
        dbias: Vector | None = None,
        dmean: Vector | None = None,
        dvariance: Vector | None = None,
        count: Count | None = None,
    ) -> Count:
        """Run a `Job` with these fields, and return the batch's count."""
        values, counts, seats, threads = self._values, None, None, 1
        if count is not None:
            values, counts = (count, None) if isinstance(count, int) else (0, count)
        elif mask is not None and self._operation & REDUCTIONS:
            counts = empty(self.layout.channel_shape, np.int64)
        if self._shared and (lent := LENT.get()):
            seats, threads = lent
        elif self._shared:
            threads = get_threads()
            seats = POOL.seats(threads)
        # A plain tuple in the order of `Job` is several times quicker to build than the named one.
        job = (
            self._operation, x, dy, mask, out, mean, variance, scale, bias,
            epsilon, 1 if epsilon_outside else 0, inv_std, dscale, dbias, dmean, dvariance,
            values, counts, self._partials and empty(self._partials),
        )  # fmt: skip
        if launch(self._plan, job, seats, threads):  # type: ignore[arg-type]
            checks.not_negative("variance", variance)
        return values if counts is None else simplest(counts)


call_for = functools.lru_cache(maxsize=4096)(Call)


def new_output(layout: Layout) -> Array:
    if layout.strides is None:
        return empty(layout.shape, layout.dtype)
    return ndarray(layout.shape, layout.dtype, None, 0, layout.strides)
