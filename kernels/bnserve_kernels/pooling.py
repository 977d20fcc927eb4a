"""Pooled averaging in this process, cheap enough to run on every step of an RL environment."""

import functools
import importlib
from typing import Any

import numpy as np
from numpy import empty

from bnserve_kernels import checks, running
from bnserve_kernels.arrays import FLOAT32, FLOAT64, INTEGERS, Array, Shape, Vector, result_dtype
from bnserve_kernels.checks import MAX_COUNT
from bnserve_kernels.conventions import Settings
from bnserve_kernels.layout import layout_of
from bnserve_kernels.results import Count, Moments
from bnserve_kernels.running import VECTORS, Skip, State

_SAMPLE_RESULTS = {dtype: result_dtype(dtype) for dtype in (FLOAT32, FLOAT64, *INTEGERS)}


class Pool:
    """A state that takes batches as `running.update` does, and their moments kept apart from it.

    No array is changed once it is made, so a reader of `state` needs no lock.
    """

    __slots__ = ("_sample", "_zeros", "added", "batches", "settings", "state")

    def __init__(self, state: State, settings: Settings) -> None:
        self._zeros = np.zeros(settings.channels)
        self.added, self.batches = Moments(0, self._zeros, self._zeros), 0
        self.rebase(state, settings)

    def rebase(self, state: State, settings: Settings) -> None:
        """Start again from `state`, with the batches that have not been taken on top."""
        shape = self._zeros.shape
        vectors = (checks.vector(name, getattr(state, name), shape) for name in VECTORS)
        mean, variance, scale, bias = vectors
        counts = state.count, state.batches, state.version
        state = State(mean, variance, scale, bias, *counts, state.primed)
        merged = running.update(state, settings, self.added, self.batches)
        self.state, self.settings = merged if isinstance(merged, State) else state, settings
        self._sample: tuple[Shape, tuple[int, ...]] | None = None

    def take(self) -> tuple[Moments, int]:
        """The moments added since the last time, and how many batches they gather."""
        taken = self.added, self.batches
        self.added, self.batches = Moments(0, self._zeros, self._zeros), 0
        return taken

    def add(self, batch: Moments) -> Skip | None:
        """Take in checked moments, or say why not."""
        if self._add_compiled(batch.count, batch.mean, batch.variance):
            return None
        state, added = running.update(self.state, self.settings, batch), self.added + batch
        if not isinstance(state, State):
            return state
        if not np.isfinite((added.mean, added.variance)).all():
            return "not_finite"
        self.state, self.added, self.batches = state, added, self.batches + 1
        return None

    def add_sample(self, x: Array) -> tuple[Array, Vector, tuple[int, ...]] | None:
        """Take in one value for each channel, and normalize it: (y, inv_std, kept axes).

        None means that nothing was done, and x needs `add` and the general kernels.
        """
        dtype, zeros = _SAMPLE_RESULTS.get(x.dtype), self._zeros
        if x.size != zeros.size or dtype is None or not x.flags.c_contiguous:
            return None
        settings, sample = self.settings, self._sample
        if sample is None or sample[0] != x.shape:
            layout = layout_of(x.shape, x.strides, x.dtype, settings.axes_for(x.ndim))
            if layout.channel_shape != zeros.shape:
                return None
            self._sample = sample = x.shape, layout.axes
        values = x.astype(FLOAT64)
        if not self._add_compiled(1, values, zeros):
            return None
        state, y, inv_std = self.state, empty(sample[0], dtype), empty(zeros.shape)
        _compiled().normalize_sample(
            zeros.size, values, state.mean, state.variance, state.scale, state.bias,
            settings.epsilon, settings.epsilon_outside, inv_std, y, dtype.itemsize,
        )  # fmt: skip
        return y, inv_std, sample[1]

    def _add_compiled(self, count: Count, mean: Vector, variance: Vector) -> bool:
        """The usual batch: finite, with one count for all channels, into a biased variance."""
        old, added = self.state, self.added
        seen, held = old.count, added.count
        if type(count) is not int or type(seen) is not int or type(held) is not int:
            return False
        if self.settings.unbiased or not 0 < count <= MAX_COUNT - seen or old.batches == MAX_COUNT:
            return False
        merge, shape, size = _compiled().merge, self._zeros.shape, self._zeros.size
        new = State(
            empty(shape), empty(shape), old.scale, old.bias,
            seen + count, old.batches + 1, old.version, True,
        )  # fmt: skip
        more = Moments(held + count, empty(shape), empty(shape))
        if merge(
            size, seen, old.mean, old.variance, count, mean, variance, new.mean, new.variance
        ) or merge(
            size, held, added.mean, added.variance, count, mean, variance, more.mean, more.variance
        ):
            return False
        self.state, self.added = new, more
        self.batches += 1
        return True


@functools.cache
def _compiled() -> Any:
    return importlib.import_module("bnserve_kernels.cpu.pooling")
