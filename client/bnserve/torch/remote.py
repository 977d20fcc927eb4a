"""A layer's Forward and Backward on the server."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bnserve.blocking import Session
from bnserve.calls.forward import session_forward
from bnserve.drivers.threads import blocking
from bnserve.results import Result
from bnserve.torch.fields import to_host
from bnserve.torch.function import Gradients, has_memory
from bnserve.torch.operators import Vectors
from bnserve.torch.synced import Rounds, like
from bnserve_kernels.arrays import Array, as_array

_DROPPED = np.empty(0)
_forward = blocking(session_forward)
"""Unlike `Session.forward`, it does not first flush the pass that is under way."""


class Remote:
    """One call of a layer on its session, with the session's ε and running statistics."""

    _result: Result

    def __init__(
        self,
        session: Session,
        rounds: Rounds | None,
        keep: bool,
        note_version: Callable[[int], None] | None,
    ) -> None:
        self._session, self._rounds, self._keep = session, rounds, keep
        self._note_version, self.is_synced = note_version, rounds is not None

    def forward(
        self, x: Tensor, vectors: Vectors, epsilon: float
    ) -> tuple[Tensor, Array, int] | None:
        weight, bias, mean, _ = vectors
        host = x.cpu()
        y = torch.empty_like(host)
        self._result = result = _forward(
            self._session,
            host,
            training=mean is None,
            update=False,
            scale=np.ones(x.shape[1]) if weight is None else to_host(weight),
            bias=np.zeros(x.shape[1]) if bias is None else to_host(bias),
            axes=1,
            keep="server" if self._keep else False,
            sync=self._rounds.next() if self._rounds else None,
            out=as_array("y", y),
        )
        if self._note_version:
            self._note_version(result.version)
        if result.saved and result.saved.statistics.epsilon != epsilon:
            return None  # Another client has just changed it.
        result.y = _DROPPED  # torch holds x, or recomputes it, and nothing here may hold y.
        return y.to(x.device), np.stack((result.mean, result.variance)), int(result.count)

    def backward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Array,
        epsilon: float,
        training: bool,
        dy: Tensor,
    ) -> Gradients | None:
        if not has_memory(dy):
            return None
        host = x.cpu()
        dx, sync = torch.empty_like(host), self._rounds.next() if self._rounds else None
        sums = self._session.backward(
            self._result, dy.cpu(), x=host, sync=sync, out=as_array("dx", dx)
        )
        return dx.to(x.device), like(weight, sums.dscale), like(bias, sums.dbias)
