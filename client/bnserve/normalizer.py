"""A running normalizer whose statistics every process shares, as a picklable face on `local()`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self, Unpack

from bnserve.handles import ConnectOptions
from bnserve.local.shared_moments import SharedMoments
from bnserve_kernels import checks, conventions, pooling
from bnserve_kernels.arrays import FLOAT32, FLOAT64, Array, TensorLike, as_array
from bnserve_kernels.conventions import Channels
from bnserve_kernels.errors import invalid
from bnserve_kernels.running import State, require_primed


class Normalizer:
    """Normalizes samples by the exact moments of all that any process has added to a session.

    It connects on first use, and again after a fork or an unpickling. If `shape` is a dict, each
    key has the session `LAYER.KEY`, and inputs, outputs and statistics are dicts too.
    """

    def __init__(
        self,
        address: str,
        model: str,
        layer: str = "default",
        *,
        shape: Channels | Mapping[str, Channels] | None = None,
        clip: float | None = None,
        center: bool = True,
        epsilon: float | None = None,
        flush_every: float = 1.0,
        **options: Unpack[ConnectOptions],
    ) -> None:
        """Without `shape` the session must exist. `center=False` only divides, as for rewards."""
        self.clip = None if clip in (None, math.inf) else checks.number("clip", clip)
        self.center = conventions.flag("center", center)

        def shared(name: str, channels: Channels | None) -> SharedMoments:
            return SharedMoments(address, model, name, channels, epsilon, flush_every, options)

        self._shared = (
            {key: shared(f"{layer}.{key}", part) for key, part in shape.items()}
            if isinstance(shape, Mapping)
            else shared(layer, shape)
        )

    def __repr__(self) -> str:
        return f"<bnserve normalizer of {self._shared}>"

    def __call__(self, x: Any, *, update: bool = True) -> Any:
        """Add a sample or a batch to the statistics, unless `update` is False, and normalize it."""
        if not isinstance(shared := self._shared, dict):
            return self._normalize(shared, shared.rows(x), update)
        rows = self._rows(x)
        return {**x, **{key: self._normalize(shared[key], rows[key], update) for key in shared}}

    def update(self, x: Any) -> None:
        """Add a sample or a batch to the statistics. Values that are not finite are left out."""
        self._map(SharedMoments.add, self._rows(x))

    def inverse(self, y: Any) -> Any:
        """Return the x that the present statistics normalize to y. Clipping cannot be undone."""
        x = self._map(self._denormalize, self._rows(y))
        return {**y, **x} if isinstance(x, dict) else x

    @property
    def mean(self) -> Any:
        return self._map(lambda shared: shared.state().mean.copy())

    @property
    def variance(self) -> Any:
        return self._map(lambda shared: shared.state().variance.copy())

    @property
    def count(self) -> Any:
        """The samples seen: an int, or an array once some values have been left out."""
        return self._map(lambda shared: shared.state().count + 0)

    def load(self, source: Any) -> None:
        """Replace the statistics, for every process, by those of another normalizer.

        `source` has `mean`, `var` or `variance`, and `count`, as a RunningMeanStd does. For a dict
        of shapes it is a dict of those.
        """
        self._map(SharedMoments.load, source)

    def flush(self) -> None:
        """Store this process's samples, and fetch every other's. It is safe in a signal handler."""
        self._map(SharedMoments.flush)

    def close(self) -> None:
        """Store this process's samples and disconnect. A later call connects again."""
        self._map(SharedMoments.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _rows(self, x: TensorLike) -> Any:
        """Check all of x, so that none of it counts if a part is wrong."""
        return self._map(SharedMoments.rows, x)

    def _map(self, function: Callable[..., Any], *values: Any) -> Any:
        """Apply `function` to each session, with that session's part of `values`."""
        if not isinstance(self._shared, dict):
            return function(self._shared, *values)
        for value in values:
            if not (isinstance(value, Mapping) and value.keys() >= self._shared.keys()):
                got = list(value) if isinstance(value, Mapping) else type(value).__name__
                raise invalid("x", f"a dict with the keys {list(self._shared)}", got)
        parts = self._shared.items()
        return {key: function(shared, *(value[key] for value in values)) for key, shared in parts}

    def _normalize(self, shared: SharedMoments, x: Array, update: bool) -> Array:
        state = shared.add(x) if update else _primed(shared)
        dtype, epsilon = FLOAT64 if x.dtype == FLOAT64 else FLOAT32, shared.local.settings.epsilon
        clip = math.inf if self.clip is None else self.clip
        return pooling.normalize(x, state, epsilon, dtype, False, self.center, clip)[0]

    def _denormalize(self, shared: SharedMoments, y: Array) -> Array:
        x = pooling.denormalize(y, _primed(shared), shared.local.settings.epsilon, self.center)
        return as_array("y", x).astype(FLOAT64 if y.dtype == FLOAT64 else FLOAT32)


def _primed(shared: SharedMoments) -> State:
    if not (state := shared.state()).primed:
        shared.flush()
        require_primed(shared.local.replica.view.record, state := shared.state())
    return state
