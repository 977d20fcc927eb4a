"""The pooled moments of one session, behind a `local()` that opens itself in each process."""

import copy
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np

from bnserve.blocking import Client, Local
from bnserve.handles import ConnectOptions, text
from bnserve.results import warn_of
from bnserve_kernels import conventions, pooling
from bnserve_kernels.arrays import Array, Shape, TensorLike, as_array
from bnserve_kernels.conventions import Channels
from bnserve_kernels.errors import Conflict, invalid
from bnserve_kernels.running import State
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values

_CLIENTS = weakref.WeakValueDictionary[tuple[object, ...], Client]()
"""One for each address and set of options, however many normalizers a process has."""
_OPEN = weakref.WeakSet["SharedMoments"]()


class SharedMoments:
    """It connects on first use. A fork, a copy or a pickle has no connection and no buffer."""

    def __init__(
        self,
        address: str,
        model: str,
        layer: str,
        shape: Channels | None,
        epsilon: float | None,
        flush_every: float,
        options: ConnectOptions,
    ) -> None:
        self.address, self.model, self.layer = address, text("model", model), text("layer", layer)
        self.flush_every, self.options = flush_every, options
        self._choices = conventions.chosen(channels=shape, epsilon=epsilon, convention="running")
        self._local: Local | None = None
        self._client()  # It checks the options now, and does not connect.

    def __repr__(self) -> str:
        return f"{self.model!r}/{self.layer!r} at {self.address}"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle may end in a file, so it holds no token, though it may hold a token's Path."""
        options = self.options.copy()
        if isinstance(options.get("token"), str):
            del options["token"]
        return vars(self) | {"options": options, "_local": None}

    def __deepcopy__(self, _: object) -> Self:
        twin = copy.copy(self)
        twin.options = self.options
        return twin

    @property
    def is_open(self) -> bool:
        return self._local is not None

    @property
    def local(self) -> Local:
        return self._local or self._open()

    @property
    def shape(self) -> Shape:
        shape: Shape | None = self._choices.get("channels")
        return self.local.settings.channels if shape is None else shape

    def rows(self, x: TensorLike) -> Array:
        """Check one sample or a batch of them, and return it as the kernels take it."""
        rows, shape = pooling.as_rows(as_array("x", x)), self.shape
        if shape and rows.shape[-len(shape) :] != shape:
            raise invalid("x", f"shape {shape}, after any batch axes", f"shape {rows.shape}")
        return rows

    def state(self) -> State:
        """Return the session's state with this process's samples in it. Do not change it."""
        near = self._local or self._open()
        view, state = near.replica.current()
        if not near.replica.is_behind(view):
            return state
        near.flush()
        return near.replica.current()[1]

    def add(self, x: Array) -> State:
        """Add the finite values of checked `rows`, and return the state then."""
        near, known = self._local or self._open(), self.state()
        replica, shape = near.replica, known.mean.shape
        if near.buffers and x.size == known.mean.size:
            held = replica.add(pooling.sample_moments(x, shape))
            if held and not held[1]:
                return held[0]
        batch = pooling.finite_moments(x, shape)
        if not (near.buffers and (held := replica.add(batch))):
            near.observe(batch)
            return replica.current()[1]
        if held[1]:
            warn_of(pb.Update(skipped=values.SKIP_CODES[held[1]]), self.model, self.layer)
        return held[0]

    def load(self, source: Any, *, if_empty: bool = False) -> None:
        """Replace the statistics by the `mean`, `var` or `variance`, and `count` of `source`."""
        try:
            variance = source.var if hasattr(source, "var") else source.variance
            fields = {"mean": source.mean, "variance": variance}
            fields["count"] = np.rint(as_array("count", source.count)).astype(np.int64)
        except AttributeError:
            expected = "an object with mean, var or variance, and count"
            raise invalid("source", expected, type(source).__name__) from None
        if not if_empty:
            self.local.set(**fields)
        while if_empty and not (state := self.state()).primed:
            try:
                self.local.set(**fields, if_version=state.version)
            except Conflict:
                self.local.flush()

    def flush(self) -> None:
        if self._local:
            self._local.flush()

    def close(self) -> None:
        near, self._local = self._local, None
        if near:
            near.__exit__()

    def _client(self) -> Client:
        key = self.address, *sorted(self.options.items())
        return _CLIENTS.get(key) or _CLIENTS.setdefault(key, Client(self.address, **self.options))

    def _open(self) -> Local:
        session = self._client().session(self.model, self.layer, **self._choices)
        settings = session.settings
        if settings.axes != tuple(range(-len(settings.channels), 0)):
            raise Conflict(f"the session {self} keeps the axes {settings.axes}, not the last ones")
        self._choices["channels"] = settings.channels
        self._local = session.local(flush_every=self.flush_every).__enter__()
        _OPEN.add(self)
        return self._local


def _with_token(shared: SharedMoments) -> tuple[Any, ...]:
    return object.__new__, (SharedMoments,), vars(shared) | {"_local": None}


def _start_afresh() -> None:
    _CLIENTS.clear()
    for shared in _OPEN:
        shared._local = None


# What multiprocessing pickles goes only to another process of the same program.
ForkingPickler.register(SharedMoments, _with_token)
os.register_at_fork(after_in_child=_start_afresh)
