"""Counters, gauges and histograms that are plain dictionaries, read out when Prometheus scrapes.

A small call updates a dozen series. With prometheus_client's own, which take locks and look up
labels, that measured 8.0 µs, against 3.4 µs with these. Only the event loop writes them.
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
ReadGauge = Callable[[], dict[Labels, float]]

SECONDS = tuple(float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5))


class Counter(defaultdict[Labels, float]):
    """A value for each tuple of labels."""

    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(float)
        self.name, self.text, self.labels = name, text, labels

    def collect(self) -> Metric:
        return _filled(CounterMetricFamily(self.name, self.text, labels=self.labels), dict(self))


class Gauge(Counter):
    """Values that may fall. At each scrape, `read` supplies those that are not stored."""

    def __init__(self, name: str, text: str, *labels: str, read: ReadGauge = dict) -> None:
        super().__init__(name, text, *labels)
        self._read = read

    def collect(self) -> Metric:
        family = GaugeMetricFamily(self.name, self.text, labels=self.labels)
        return _filled(family, dict(self) | self._read())


class Histogram(defaultdict[Labels, list[float]]):
    """A histogram of seconds. Each series is its buckets, the overflow bucket, and the sum."""

    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(lambda: [0.0] * (len(SECONDS) + 2))
        self.name, self.text, self.labels = name, text, labels

    def observe(self, labels: Labels, seconds: float, count: int = 1) -> None:
        series = self[labels]
        series[bisect_left(SECONDS, seconds)] += count
        series[-1] += seconds * count

    def collect(self) -> Metric:
        family = HistogramMetricFamily(self.name, self.text, labels=self.labels)
        bounds = [*map(str, SECONDS), "+Inf"]
        for labels, (*counts, total) in dict(self).items():
            buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
            family.add_metric(labels, buckets, total)
        return family


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: dict[Labels, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
