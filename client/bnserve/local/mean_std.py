"""Shared statistics in the place of an RL library's RunningMeanStd."""

import math
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from bnserve.local.shared_moments import SharedMoments
from bnserve.results import warn
from bnserve_kernels import pooling
from bnserve_kernels.arrays import FLOAT32, Array, TensorLike
from bnserve_kernels.results import Moments

_COPIES = weakref.WeakSet[Any]()
"""The plain objects that were copied from shared ones."""


class _Statistic:
    """`mean`, `var` or `count`. Assigning one is like assigning a whole RunningMeanStd."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name, self._field = name, "variance" if name == "var" else name

    def __get__(self, rms: "SharedMeanStd | None", _: type) -> Any:
        if rms is None:
            return self
        if rms.given is not None:
            return getattr(rms.given, self._name)
        value = getattr(rms.shared.state(), self._field)
        if isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False
        return value

    def __set__(self, rms: "SharedMeanStd", value: Any) -> None:
        given = rms.copy()
        setattr(given, self._name, value)
        rms.assign(given)


class SharedMeanStd:
    """A RunningMeanStd whose moments are a session's. A subclass names the library's own class.

    Only an update writes to the session. Until the next one, values that were assigned or
    unpickled stand in for the session's, so evaluating with them changes nothing.
    """

    plain: ClassVar[type]
    mean, var, count = _Statistic(), _Statistic(), _Statistic()

    def __init__(self, shared: SharedMoments) -> None:
        self.shared = shared
        self.given: Any = None
        self._replaces = False
        """Whether `given` is to replace the session's statistics, or only to fill an empty one."""

    def __getstate__(self) -> dict[str, Any]:
        is_known = self.given is not None or self.shared.is_open
        return vars(self) | {"given": self.copy() if is_known else None}

    def __deepcopy__(self, _: object) -> Any:
        return self.copy()

    def copy(self) -> Any:
        """Return the present values as the library's own RunningMeanStd, which shares nothing."""
        plain = self.plain(shape=self.shared.shape)
        plain.mean, plain.var = np.array(self.mean), np.array(self.var)
        plain.count = self.count + 0 if np.any(self.count) else plain.count
        _COPIES.add(plain)
        return plain

    def assign(self, plain: Any) -> None:
        self.given, self._replaces = plain, True

    def update(self, x: TensorLike) -> None:
        x = self.shared.rows(x)
        self._take_given()
        self.shared.add(x)

    def update_from_moments(self, batch_mean: Array, batch_var: Array, batch_count: float) -> None:
        self._take_given()
        self.shared.local.observe(Moments(round(batch_count), batch_mean, batch_var))

    def normalize(
        self,
        x: TensorLike,
        epsilon: float,
        *,
        update: bool = False,
        center: bool = True,
        clip: float = math.inf,
    ) -> Array:
        """Return x normalized, in float32. With `update`, x is added to the statistics first."""
        shared = self.shared
        x = shared.rows(x)
        if update:
            self._take_given()
            state = shared.add(x)
        elif self.given is not None:
            state = pooling.state_of(self.given.mean, self.given.var, shared.shape)
        elif not (state := shared.state()).primed and center:
            shared.flush()
            if not (state := shared.state()).primed:
                warn(f"the session {shared} has no statistics yet, and updates are off")
        return pooling.normalize(x, state, epsilon, FLOAT32, False, center, clip)[0]

    def _take_given(self) -> None:
        if self.given is not None:
            self.shared.load(self.given, if_empty=not self._replaces)
            self.given, self._replaces = None, False


class SharingWrapper:
    """Comes first among the bases of an environment wrapper that shares its statistics.

    A library's own object that is assigned to `obs_rms` or the like is imported at the next update.
    A copy of shared statistics, as an evaluation callback assigns, takes their place here alone.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        is_statistics = name.endswith("_rms")
        super().__setattr__(
            name, _assigned(vars(self).get(name), value) if is_statistics else value
        )

    def flush(self) -> None:
        """Store this process's samples, and fetch every other's."""
        for shared in self._sessions():
            shared.flush()

    def close(self, **kwargs: Any) -> None:
        try:
            for shared in self._sessions():
                shared.close()
        finally:
            super().close(**kwargs)  # type: ignore[misc]

    def _sessions(self) -> Iterator[SharedMoments]:
        for value in list(vars(self).values()):
            for rms in value.values() if isinstance(value, dict) else (value,):
                if isinstance(rms, SharedMeanStd):
                    yield rms.shared


def _assigned(held: Any, value: Any) -> Any:
    if isinstance(held, dict) and isinstance(value, dict):
        return {key: _assigned(held.get(key), part) for key, part in value.items()}
    if not isinstance(held, SharedMeanStd) or isinstance(value, SharedMeanStd) or value in _COPIES:
        return value
    held.assign(value)
    return held
