"""Pooled averaging in this process, cheap enough to run on every step of an RL environment.

A batch goes both into a state and into the moments that have been `added` to that state since some
earlier time. Nothing is changed in place, so callers need no lock.
"""

import functools
import importlib
import math
from typing import Any

import numpy as np
from numpy import empty

from bnserve_kernels import cache, checks, running
from bnserve_kernels.arrays import FLOAT32, FLOAT64, Array, DType, Shape, Vector
from bnserve_kernels.checks import MAX_COUNT
from bnserve_kernels.conventions import Settings
from bnserve_kernels.results import Count, Moments, reshaped, simplest
from bnserve_kernels.running import Skip, State

_LOADABLE = frozenset((FLOAT64, FLOAT32, np.dtype(np.uint8)))


@functools.lru_cache(maxsize=16)
def no_moments(channels: Shape) -> Moments:
    zeros = np.zeros(channels)
    return Moments(0, zeros, zeros)


def add(
    state: State, settings: Settings, added: Moments, batch: Moments
) -> tuple[State, Moments] | Skip:
    """Return `state` and `added` with checked moments in them, or why those must be left out."""
    if both := _add_compiled(state, settings, added, batch):
        return both
    batch = reshaped(batch, settings.channels)
    new, added = running.update(state, settings, batch), added + batch
    if not isinstance(new, State):
        return new
    return (new, added) if np.isfinite((added.mean, added.variance)).all() else "not_finite"


def as_rows(x: Array) -> Array:
    """Return x as the kernels below take it: dense, and of a dtype that they can load."""
    if x.dtype in _LOADABLE:
        return x if x.flags.carray else x.copy()
    return x.astype(FLOAT32 if x.itemsize <= 2 else FLOAT64, "C")


def sample_moments(x: Array, channels: Shape) -> Moments:
    """Return the moments of one sample, which has one value for each channel."""
    return Moments(1, x.astype(FLOAT64, "C"), no_moments(channels).variance)


def finite_moments(x: Array, channels: Shape) -> Moments:
    """Return the moments of the finite values in x, which comes from `as_rows`."""
    if not x.size:
        return no_moments(channels)
    count, mean, variance = empty(channels, np.int64), empty(channels), empty(channels)
    rows = x.size // mean.size
    faults = _compiled().finite_moments(rows, mean.size, x, x.itemsize, count, mean, variance)
    return Moments(simplest(count) if faults else rows, mean, variance)


def normalize(
    x: Array,
    state: State,
    epsilon: float,
    dtype: DType,
    epsilon_outside: bool = False,
    center: bool = True,
    clip: float = math.inf,
) -> tuple[Array, Vector]:
    """Return y, in float32 or float64, and inv_std for x, which comes from `as_rows`."""
    shape, size = state.mean.shape, state.mean.size
    y, inv_std = empty(x.shape, dtype), empty(shape)
    mean = state.mean if center else no_moments(shape).mean
    _compiled().normalize(
        x.size // size, size, x, x.itemsize, mean, state.variance, state.scale, state.bias,
        epsilon, epsilon_outside, clip, inv_std, y, dtype.itemsize,
    )  # fmt: skip
    return y, inv_std


def state_of(mean: Array, variance: Array, channels: Shape) -> State:
    """Return a state that normalizes by a caller's `mean` and `variance` alone."""
    vectors = checks.vector("mean", mean, channels), checks.vector("variance", variance, channels)
    return State(*vectors, np.ones(channels), no_moments(channels).mean)


def denormalize(y: Array, state: State, epsilon: float, center: bool) -> Array:
    """Return the x that `normalize` turns into y, in float64."""
    x: Array = (y - state.bias) * (np.sqrt(state.variance + epsilon) / state.scale)
    return x + state.mean if center else x


def _add_compiled(
    old: State, settings: Settings, added: Moments, batch: Moments
) -> tuple[State, Moments] | None:
    """Add the usual batch: finite, not empty, and into a biased variance."""
    seen, held, count, shape = old.count, added.count, batch.count, settings.channels
    if type(count) is int and type(seen) is int and type(held) is int:
        merge, is_usual = _compiled().merge, 0 < count <= MAX_COUNT - seen
        total: Count = seen + count
        more: Count = held + count
    else:
        seen, held, count = (np.full(shape, each, np.int64) for each in (seen, held, count))
        merge, total, more = _compiled().merge_uneven, simplest(seen + count), held + count
        is_usual = bool(count.any() and np.max(total) <= MAX_COUNT)
    if settings.unbiased or not is_usual or old.batches == MAX_COUNT:
        return None
    new = State(
        empty(shape), empty(shape), old.scale, old.bias, total, old.batches + 1, old.version, True
    )
    buffer, size = Moments(more, empty(shape), empty(shape)), old.mean.size
    other = count, batch.mean, batch.variance
    if merge(size, seen, old.mean, old.variance, *other, new.mean, new.variance) or merge(
        size, held, added.mean, added.variance, *other, buffer.mean, buffer.variance
    ):
        return None
    return new, buffer


@functools.cache
def _compiled() -> Any:
    """Load the kernels, one process at a time, so that a crowd starts only one compiler."""
    folder = importlib.import_module("bnserve_kernels.cpu.jit.compile").cache_folder()
    with cache.lock_if_missing(folder / "pooling"):
        return importlib.import_module("bnserve_kernels.cpu.pooling")
