"""Pooled averaging in this process, cheap enough to run on every step of an RL environment.

A batch goes both into a state and into the moments that have been `added` to that state since some
earlier time. Nothing is changed in place, so callers need no lock.
"""

import functools
import importlib
from typing import Any

import numpy as np
from numpy import empty

from bnserve_kernels import running
from bnserve_kernels.arrays import FLOAT32, FLOAT64, INTEGERS, Array, Shape, Vector, result_dtype
from bnserve_kernels.checks import MAX_COUNT
from bnserve_kernels.conventions import Settings
from bnserve_kernels.results import Count, Moments
from bnserve_kernels.running import Skip, State

SAMPLE_RESULTS = {dtype: result_dtype(dtype) for dtype in (FLOAT32, FLOAT64, *INTEGERS)}
"""The dtypes that `add_sample` takes, and the dtype of y for each."""


@functools.lru_cache(maxsize=16)
def no_moments(channels: Shape) -> Moments:
    zeros = np.zeros(channels)
    return Moments(0, zeros, zeros)


def add(
    state: State, settings: Settings, added: Moments, batch: Moments
) -> tuple[State, Moments] | Skip:
    """Return `state` and `added` with checked moments in them, or why those must be left out."""
    if both := _add_compiled(state, settings, added, batch.count, batch.mean, batch.variance):
        return both
    new, added = running.update(state, settings, batch), added + batch
    if not isinstance(new, State):
        return new
    return (new, added) if np.isfinite((added.mean, added.variance)).all() else "not_finite"


def add_sample(
    state: State, settings: Settings, added: Moments, x: Array
) -> tuple[State, Moments, Array, Vector] | None:
    """Add one value for each channel and normalize it. Return (state, added, y, inv_std).

    None means that x needs `add` and the general kernels.
    """
    dtype, zeros = SAMPLE_RESULTS.get(x.dtype), no_moments(settings.channels).mean
    if x.size != zeros.size or dtype is None or not x.flags.c_contiguous:
        return None
    values = x.astype(FLOAT64)
    if not (both := _add_compiled(state, settings, added, 1, values, zeros)):
        return None
    state, added = both
    y, inv_std = empty(x.shape, dtype), empty(zeros.shape)
    _compiled().normalize_sample(
        zeros.size, values, state.mean, state.variance, state.scale, state.bias,
        settings.epsilon, settings.epsilon_outside, inv_std, y, dtype.itemsize,
    )  # fmt: skip
    return state, added, y, inv_std


def _add_compiled(
    old: State, settings: Settings, added: Moments, count: Count, mean: Vector, variance: Vector
) -> tuple[State, Moments] | None:
    """Add the usual batch: finite, with one count for all channels, into a biased variance."""
    seen, held = old.count, added.count
    if type(count) is not int or type(seen) is not int or type(held) is not int:
        return None
    if settings.unbiased or not 0 < count <= MAX_COUNT - seen or old.batches == MAX_COUNT:
        return None
    merge, shape, size = _compiled().merge, settings.channels, mean.size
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
        return None
    return new, more


@functools.cache
def _compiled() -> Any:
    return importlib.import_module("bnserve_kernels.cpu.pooling")
