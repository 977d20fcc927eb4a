"""The inputs that Forward keeps, so that Backward need send only dy."""

import asyncio
import functools
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from bnserve_kernels.device import Buffer
from bnserve_kernels.errors import FailedPrecondition
from bnserve_protos.wire.errors import INPUT_GONE
from bnserve_server.budget import Budget
from bnserve_server.callers import Scope
from bnserve_server.observability.metrics import Metrics

_OVERHEAD_BYTES = 1024
_HANDLE_BYTES = 16


class _Kept(NamedTuple):
    x: Buffer
    scope: Scope
    """That of the caller who sent it. To a caller with any other scope it is as if gone."""
    expiry: set[bytes] | asyncio.TimerHandle


class KeptInputs:
    """Holds inputs under random handles, until they are released, evicted or expire."""

    def __init__(self, budget: Budget, metrics: Metrics, lifetime: float) -> None:
        self._budget, self._metrics, self._lifetime = budget, metrics, lifetime
        self._handles = _random_handles()
        self._inputs: dict[bytes, _Kept] = {}

    def add(self, x: Buffer, scope: Scope, stream_handles: set[bytes] | None) -> bytes:
        """Keep `x` and return its handle. It ends with its stream or, with none, on a timer."""
        handle = next(self._handles)
        if stream_handles is None:
            timer = asyncio.get_running_loop().call_later(self._lifetime, self.release, handle)
            self._inputs[handle] = _Kept(x, scope, timer)
        else:
            self._inputs[handle] = _Kept(x, scope, stream_handles)
            stream_handles.add(handle)
        self._metrics.kept[()] += 1
        self._budget.hold(
            handle, x.nbytes + _OVERHEAD_BYTES, functools.partial(self._evict, handle)
        )
        return handle

    def get(self, handle: bytes, scope: Scope) -> Buffer:
        kept = self._inputs.get(handle)
        if kept is None or kept.scope != scope:
            raise input_gone(self._metrics)
        self._budget.touch(handle)
        return kept.x

    def release(self, handle: bytes, scope: Scope | None = None) -> None:
        """Drop an input. `scope` is the caller's, where a caller asks for that."""
        if (kept := self._inputs.get(handle)) and scope in (None, kept.scope):
            self._budget.drop(handle)
            self._metrics.kept[()] -= 1
            expiry = self._inputs.pop(handle).expiry
            if isinstance(expiry, set):
                expiry.discard(handle)
            else:
                expiry.cancel()

    def evict_all(self) -> None:
        for handle in list(self._inputs):
            self._evict(handle)

    def _evict(self, handle: bytes) -> None:
        self._metrics.evictions["kept_input",] += 1
        self.release(handle)


def _random_handles() -> Iterator[bytes]:
    """Yield handles, drawn many at a time since each draw releases the GIL."""
    while True:
        drawn = secrets.token_bytes(1024 * _HANDLE_BYTES)
        for start in range(0, len(drawn), _HANDLE_BYTES):
            yield drawn[start : start + _HANDLE_BYTES]


def input_gone(metrics: Metrics) -> FailedPrecondition:
    metrics.resends[()] += 1
    message = "the server no longer holds this call's input; send the call again with x"
    return FailedPrecondition(message, INPUT_GONE)
