"""How far inference batches sit from the running statistics, measured on a sample of them.

Sampled batches are standardized by the statistics that normalized them, and pooled. With no drift
each channel then has mean 0 and deviation 1, however small the batches are. A layer's score is the
root mean square over channels of the distance from that point. A model's is its worst layer's.
"""

import math
import random
import time
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from bnserve_kernels.arrays import Array, Vector
from bnserve_kernels.results import Moments
from bnserve_protos.wire.values import Record
from bnserve_server.observability.metrics import Metrics
from bnserve_server.observability.series import Labels

_SHARE_OF_CALLS = 1 / 200
"""Measuring a small batch costs about two whole calls."""
_SHARE_OF_TIME = 1 / 1000
"""What a quiet server may spend, where a share of its calls would be too few to judge by."""
_LEAST_GAP_SECONDS = 0.05
_FIRST_BATCHES, _FIRST_VALUES = 16, 1 << 24
"""A session's first batches are all measured, while that is cheap, to give it a score at once."""
_STALE_SECONDS = 600.0
_MOST_SESSIONS, _MOST_CHANNELS = 8192, 256

_WINDOW = 256
"""Sampled batches, after which the old ones fade."""
_FARTHEST = 10.0
"""In deviations. Anything farther, or not finite, counts as this, so one wild batch soon fades."""
_CHANCE = 3.0
"""The standard errors that are put down to chance."""


@dataclass(slots=True)
class _Sample:
    """One session's sampled batches."""

    labels: Labels
    moments: Array
    """(2, channels): the mean and the mean square, standardized."""
    batches: int = 0
    values: int = 0
    noise: float = 0.0
    """The variance of that mean if each batch were one value: an image's pixels go together."""
    score: float = 0.0
    stale_at: float = 0.0

    def add(self, moments: Array) -> None:
        self.batches += 1
        share = 1 / min(self.batches, _WINDOW)
        self.moments += share * (moments - self.moments)
        self.noise = (1 - share) ** 2 * self.noise + share**2
        mean, square = self.moments
        spread = np.sqrt(abs(square - mean * mean)) - 1
        distance = (mean @ mean + spread @ spread) / len(mean)
        self.score = math.sqrt(max(distance - _CHANCE**2 * self.noise, 0))


class Drift:
    """Samples inference batches, and scores each session's drift."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._samples: OrderedDict[str, _Sample] = OrderedDict()
        self._next = 0.0

    def is_due(self, session: Record) -> bool:
        """Say whether to measure this batch. It is random, as a fixed step could miss layers."""
        now, sample = time.monotonic(), self._samples.get(session.id)
        if sample is None:
            is_new = len(self._samples) < _MOST_SESSIONS
        else:
            is_new = sample.batches < _FIRST_BATCHES and sample.values < _FIRST_VALUES
        if not is_new and now < self._next and random.random() >= _SHARE_OF_CALLS:
            return False
        self._next = max(self._next, now + _LEAST_GAP_SECONDS)
        return True

    def record(self, session: Record, batch: Moments, seconds: float) -> None:
        """Add a batch's moments, which have the session's shape and took `seconds` to measure."""
        began = time.monotonic()
        self._forget(began)
        if session.state.mean.size and np.any(batch.count):
            moments = _standardized(batch, session)
            sample = self._samples.get(session.id) or _Sample(
                self._metrics.labels_of(session), np.zeros_like(moments)
            )
            sample.add(moments)
            sample.values += int(np.max(batch.count)) * batch.mean.size
            sample.stale_at = began + _STALE_SECONDS
            self._samples[session.id] = sample
            self._samples.move_to_end(session.id)
        now = time.monotonic()
        seconds += now - began
        self._metrics.drift_cost[()] += seconds
        self._next = now + seconds / _SHARE_OF_TIME

    def _forget(self, now: float) -> None:
        samples = self._samples
        while samples and (
            len(samples) > _MOST_SESSIONS or next(iter(samples.values())).stale_at < now
        ):
            samples.popitem(last=False)

    def scores(self) -> dict[Labels, float]:
        now, scores = time.monotonic(), dict[Labels, float]()
        for sample in list(self._samples.values()):
            if now < sample.stale_at:
                scores[sample.labels] = max(sample.score, scores.get(sample.labels, 0))
        return scores


@np.errstate(all="ignore")
def _standardized(batch: Moments, session: Record) -> Array:
    """Return the batch's standardized mean and mean square. A dead channel scores 0."""
    state, epsilon = session.state, session.settings.epsilon
    if session.settings.epsilon_outside:
        epsilon *= epsilon
    unit = _subsample(state.variance) + epsilon
    mean = (_subsample(batch.mean) - _subsample(state.mean)) / np.sqrt(unit)
    mean = np.fmax(np.fmin(mean, _FARTHEST), -_FARTHEST)
    variance = np.fmin((_subsample(batch.variance) + epsilon) / unit, _FARTHEST**2)
    moments = np.array([mean, variance + mean * mean])
    if not isinstance(batch.count, int):
        moments[:, _subsample(batch.count) == 0] = [[0], [1]]
    return moments


def _subsample(vector: Vector | Array) -> Array:
    """Return at most `_MOST_CHANNELS` evenly spaced channels."""
    return vector.reshape(-1)[:: math.ceil(vector.size / _MOST_CHANNELS)]
