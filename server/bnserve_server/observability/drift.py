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
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server.observability.labels import OTHER
from bnserve_server.observability.metrics import Metrics
from bnserve_server.observability.series import Labels

_SHARE_OF_CALLS = 1 / 200
"""Measuring a small batch costs about two whole calls."""
_SHARE_OF_TIME = 1 / 1000
"""What a quiet server may spend, where a share of its calls would be too few to judge by.
Each session has an equal part of it, so that a net's first layer cannot take it all."""
_LEAST_GAP_SECONDS = 0.05
_FIRST_BATCHES, _FIRST_VALUES = 16, 1 << 24
"""A session's first batches are all measured, while that is cheap, to give it a score at once."""
_STALE_SECONDS = 600.0
_MOST_SESSIONS, _MOST_CHANNELS = 8192, 256

_WINDOW, _LEAST_WINDOW, _WINDOW_SECONDS = 256, 64, 120.0
"""Old batches fade after so many newer ones, or after fewer if those take this long to come."""
_FARTHEST = 10.0
"""In deviations. Anything farther, or not finite, counts as this, so one wild batch soon fades."""
_CHANCE = 3.0
"""The standard errors that are put down to chance."""


@dataclass(slots=True)
class Sample:
    """One session's sampled batches."""

    origin: tuple[str, int]
    """The session's id and epoch. Batches say nothing of statistics that have replaced theirs."""
    step: int
    """The distance between the channels that are watched."""
    moments: Array
    """(2, channels): the mean and the mean square, standardized."""
    labels: Labels = ()
    batches: int = 0
    values: int = 0
    noise: float = 0.0
    """The variance of that mean if each batch were one value: an image's pixels go together."""
    score: float = 0.0
    seconds: float = math.inf
    """What the latest batch took to measure."""
    sampled_at: float = 0.0
    due_at: float = 0.0

    def add(self, batch: Moments, session: Record, now: float) -> None:
        """Pool a batch with the earlier ones, and score them anew."""
        pace = max(now - self.sampled_at, 1e-3) if self.batches else 1e-3
        window = min(max(_WINDOW_SECONDS / pace, _LEAST_WINDOW), _WINDOW)
        # A batch that weighs more is held nearer, so that a wild one does no more harm.
        moments = _standardized(batch, session, _FARTHEST * math.sqrt(window / _WINDOW))
        self.batches += 1
        self.values += int(np.max(batch.count)) * batch.mean.size
        self.sampled_at = now
        share = 1 / min(self.batches, window)
        self.moments += share * (moments - self.moments)
        self.noise = (1 - share) ** 2 * self.noise + share**2
        mean, spread = self._departures()
        distance = (mean @ mean + spread @ spread) / len(mean)
        self.score = math.sqrt(max(distance - _CHANCE**2 * self.noise, 0))

    def worst_channels(self, count: int) -> list[pb.ChannelDrift]:
        mean, spread = self._departures()
        worst = np.argsort(-np.hypot(mean, spread), kind="stable")[:count].tolist()
        return [
            pb.ChannelDrift(channel=at * self.step, mean=mean[at], deviation=spread[at] + 1)
            for at in worst
        ]

    def _departures(self) -> tuple[Array, Array]:
        """Return how far each channel's mean is from 0, and its deviation from 1."""
        mean, square = self.moments
        return mean, np.sqrt(abs(square - mean * mean)) - 1


class Drift:
    """Samples inference batches, and scores each session's drift."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._samples: OrderedDict[tuple[str, str], Sample] = OrderedDict()
        """By model and layer, with the latest to be sampled at the end."""

    def is_due(self, session: Record) -> bool:
        """Say whether to measure this batch. It is random, as a fixed step could miss layers."""
        sample, is_drawn = self._sample_of(session), random.random() < _SHARE_OF_CALLS
        if sample is None:
            return is_drawn or len(self._samples) < _MOST_SESSIONS
        now = time.monotonic()
        is_new = sample.batches < _FIRST_BATCHES and sample.values < _FIRST_VALUES
        if not (is_new or is_drawn or now >= sample.due_at):
            return False
        sample.due_at = max(sample.due_at, now + _LEAST_GAP_SECONDS)
        return True

    def record(self, session: Record, batch: Moments, seconds: float) -> None:
        """Add a batch's moments, which have the session's shape and took `seconds` to measure."""
        if not (session.state.mean.size and np.any(batch.count)):
            return
        began, name, mean = time.monotonic(), (session.model, session.layer), session.state.mean
        self._drop_stale(began)
        sample = self._sample_of(session) or Sample(
            (session.id, session.epoch), _step(mean), np.zeros((2, _subsample(mean).size))
        )
        sample.labels = self._metrics.labels_of(session)
        sample.add(batch, session, began)
        self._samples[name] = sample
        self._samples.move_to_end(name)
        now = time.monotonic()
        seconds += now - began
        self._metrics.drift_cost[()] += seconds
        # The lesser of two timings, as one that met a pause would cost the session minutes.
        cost, sample.seconds = min(seconds, sample.seconds), seconds
        sample.due_at = now + cost * len(self._samples) / _SHARE_OF_TIME

    def forget(self, model: str, layer: str) -> None:
        self._samples.pop((model, layer), None)

    def samples_of(self, model: str) -> list[tuple[str, Sample]]:
        """Return a model's layers with their samples, worst first."""
        return [(layer, sample) for (name, layer), sample in self._ranked() if name == model]

    def scores(self) -> dict[Labels, float]:
        """Return the highest score under each label."""
        return {sample.labels: sample.score for _, sample in reversed(self._ranked())}

    def worst_layers(self) -> dict[Labels, float]:
        """Return the score of each labelled model's worst layer, by model and layer."""
        ranked = [item for item in reversed(self._ranked()) if item[1].labels[0] != OTHER]
        return dict({name[0]: (name, sample.score) for name, sample in ranked}.values())

    def _sample_of(self, session: Record) -> Sample | None:
        sample = self._samples.get((session.model, session.layer))
        return sample if sample and sample.origin == (session.id, session.epoch) else None

    def _ranked(self) -> list[tuple[tuple[str, str], Sample]]:
        """Return the samples that are not stale, worst first. Any thread may call this."""
        oldest = time.monotonic() - _STALE_SECONDS
        fresh = [item for item in list(self._samples.items()) if item[1].sampled_at > oldest]
        return sorted(fresh, key=lambda item: (-item[1].score, item[0]))

    def _drop_stale(self, now: float) -> None:
        samples, oldest = self._samples, now - _STALE_SECONDS
        while samples and (
            len(samples) > _MOST_SESSIONS or next(iter(samples.values())).sampled_at < oldest
        ):
            samples.popitem(last=False)


@np.errstate(all="ignore")
def _standardized(batch: Moments, session: Record, farthest: float) -> Array:
    """Return the batch's standardized mean and mean square. A dead channel scores 0."""
    state, epsilon = session.state, session.settings.epsilon
    if session.settings.epsilon_outside:
        epsilon *= epsilon
    unit = _subsample(state.variance) + epsilon
    mean = (_subsample(batch.mean) - _subsample(state.mean)) / np.sqrt(unit)
    mean = np.fmax(np.fmin(mean, farthest), -farthest)
    variance = np.fmin((_subsample(batch.variance) + epsilon) / unit, farthest**2)
    moments = np.array([mean, variance + mean * mean])
    if not isinstance(batch.count, int):
        moments[:, _subsample(batch.count) == 0] = [[0], [1]]
    return moments


def _subsample(vector: Vector | Array) -> Array:
    """Return at most `_MOST_CHANNELS` evenly spaced channels."""
    return vector.reshape(-1)[:: _step(vector)]


def _step(vector: Vector | Array) -> int:
    return math.ceil(vector.size / _MOST_CHANNELS)
