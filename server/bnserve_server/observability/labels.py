"""Bounds on the labels that come from users' names."""

import time
from collections.abc import MutableMapping
from typing import Any

from bnserve_server.observability.series import Labels

OTHER = "__other__"

_IDLE_SECONDS = 600.0
_SCAN_SECONDS = 1.0


class LabelSet:
    """Admits at most `capacity` label values to `series`, whose labels start with them.

    When it is full, values that have long been idle make room. Failing that, a new one is `OTHER`.
    """

    def __init__(self, capacity: int, *series: MutableMapping[Labels, Any]) -> None:
        self._capacity, self._series = capacity, series
        self._used_at: dict[Labels, float] = {}
        self._next_scan = 0.0

    def use(self, labels: Labels) -> Labels:
        """Return the labels to count an event under."""
        now, used_at = time.monotonic(), self._used_at
        if labels not in used_at and len(used_at) >= self._capacity:
            self._free_idle(now)
            if len(used_at) >= self._capacity:
                return (OTHER,) * len(labels)
        used_at[labels] = now
        return labels

    def free(self, labels: Labels) -> None:
        """Give up a value's place, and drop its series."""
        if self._used_at.pop(labels, None) is not None:
            for series in self._series:
                for key in [key for key in series if key[: len(labels)] == labels]:
                    del series[key]

    def _free_idle(self, now: float) -> None:
        if now >= self._next_scan:
            self._next_scan = now + _SCAN_SECONDS
            for labels, used_at in list(self._used_at.items()):
                if now - used_at > _IDLE_SECONDS:
                    self.free(labels)
