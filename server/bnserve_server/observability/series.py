"""Counters, gauges and histograms that are plain dictionaries, read out when Prometheus scrapes.

A small call updates a dozen series, and prometheus_client's locks and label lookups would cost as
much as the rest of it. Only the event loop writes these, so they need neither.
"""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

Labels = tuple[str, ...]

SECONDS = tuple(float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5))


class Counter(defaultdict[Labels, float]):
    _family: type[CounterMetricFamily | GaugeMetricFamily] = CounterMetricFamily

    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(float)
        self.name, self.text, self.labels = name, text, labels

    def collect(self) -> Metric:
        family = self._family(self.name, self.text, labels=self.labels)
        for labels, value in self._now().items():
            family.add_metric(labels, value)
        return family

    def _now(self) -> dict[Labels, float]:
        return dict(self)


class Gauge(Counter):
    _family = GaugeMetricFamily

    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(name, text, *labels)
        self.sources: dict[Labels, Callable[[], float]] = {}
        """Series that are asked for their value at each scrape."""
        self.read: Callable[[], dict[Labels, float]] = dict
        """Asked at each scrape for series that come and go."""

    def _now(self) -> dict[Labels, float]:
        asked = {labels: source() for labels, source in dict(self.sources).items()}
        return dict(self) | asked | self.read()


class Histogram(defaultdict[Labels, list[float]]):
    """Of seconds. A series is its buckets, the overflow bucket, and the sum."""

    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(lambda: [0.0] * (len(SECONDS) + 2))
        self.name, self.text, self.labels = name, text, labels

    def observe(self, labels: Labels, seconds: float) -> None:
        series = self[labels]
        series[bisect_left(SECONDS, seconds)] += 1
        series[-1] += seconds

    def collect(self) -> Metric:
        family = HistogramMetricFamily(self.name, self.text, labels=self.labels)
        bounds = [*map(str, SECONDS), "+Inf"]
        for labels, (*counts, total) in dict(self).items():
            buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
            family.add_metric(labels, buckets, total)
        return family
