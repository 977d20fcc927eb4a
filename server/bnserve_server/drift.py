"""How far inference batches sit from the running statistics, measured on a sample of them."""

import time

import numpy as np

from bnserve_kernels.results import Moments
from bnserve_protos.wire.values import Record
from bnserve_server.metrics import Metrics

_SHARE = 0.01
"""Of the server's time, that measuring may take."""


class Drift:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._next = 0.0

    def is_due(self, session: Record) -> bool:
        return time.monotonic() >= self._next

    def record(self, session: Record, batch: Moments, seconds: float) -> None:
        """`batch` is in the session's shape, and took `seconds` to measure."""
        self._next = time.monotonic() + seconds / _SHARE
        state = session.state
        with np.errstate(all="ignore"):
            shift = (batch.mean - state.mean) ** 2
            spread = (np.sqrt(batch.variance) - np.sqrt(state.variance)) ** 2
            score = np.sqrt(np.mean((shift + spread) / (state.variance + session.settings.epsilon)))
        self._metrics.drift[self._metrics.labels_of(session)] = float(score)
