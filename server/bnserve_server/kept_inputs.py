"""The inputs that Forward keeps, so that Backward need send only dy."""

import asyncio
import functools
import secrets
from collections.abc import Iterator

from bnserve_kernels.device import Buffer
from bnserve_kernels.errors import FailedPrecondition
from bnserve_protos.wire.errors import INPUT_GONE
from bnserve_server.budget import Budget
from bnserve_server.observability.metrics import Metrics

_OVERHEAD_BYTES = 1024
_HANDLE_BYTES = 16


class KeptInputs:
    def __init__(self, budget: Budget, metrics: Metrics, lifetime: float) -> None:
        self._budget = budget
        self._metrics = metrics
        self._lifetime = lifetime
        self._handles = _random_handles()
        self._inputs: dict[bytes, tuple[Buffer, set[bytes] | asyncio.TimerHandle]] = {}

    def __len__(self) -> int:
        return len(self._inputs)

    def add(self, x: Buffer, owner: set[bytes] | None) -> bytes:
        """Keep `x`, listed in its stream's `owner`. With no stream to end, it expires."""
        handle = next(self._handles)
        if owner is None:
            timer = asyncio.get_running_loop().call_later(self._lifetime, self.release, handle)
            self._inputs[handle] = x, timer
        else:
            self._inputs[handle] = x, owner
            owner.add(handle)
        self._budget.hold(
            handle, x.nbytes + _OVERHEAD_BYTES, functools.partial(self._evict, handle)
        )
        return handle

    def get(self, handle: bytes) -> Buffer:
        if handle not in self._inputs:
            raise input_gone(self._metrics)
        self._budget.touch(handle)
        return self._inputs[handle][0]

    def release(self, handle: bytes) -> None:
        if handle in self._inputs:
            self._budget.drop(handle)
            _, tie = self._inputs.pop(handle)
            if isinstance(tie, set):
                tie.discard(handle)
            else:
                tie.cancel()

    def evict_all(self) -> None:
        for handle in list(self._inputs):
            self._evict(handle)

    def _evict(self, handle: bytes) -> None:
        self._metrics.evictions["kept_input",] += 1
        self.release(handle)


def _random_handles() -> Iterator[bytes]:
    """Many at a time, since each request for random bytes lets go of the GIL."""
    while True:
        drawn = secrets.token_bytes(1024 * _HANDLE_BYTES)
        for start in range(0, len(drawn), _HANDLE_BYTES):
            yield drawn[start : start + _HANDLE_BYTES]


def input_gone(metrics: Metrics) -> FailedPrecondition:
    metrics.resends[()] += 1
    message = "the server no longer holds this call's input; send the call again with x"
    return FailedPrecondition(message, INPUT_GONE)
