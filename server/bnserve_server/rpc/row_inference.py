"""The path for an inference whose x comes in chunks: rows are answered as they arrive, in place."""

import dataclasses
import functools

import numpy as np

import bnserve_kernels as kernels
from bnserve_kernels.arrays import Vector
from bnserve_kernels.results import Normalized
from bnserve_kernels.running import State
from bnserve_protos import v1 as pb
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers.forward import Forward
from bnserve_server.rpc.methods import METHODS
from bnserve_server.rpc.stream_call import StreamCall
from bnserve_server.services import Services


class _RowForward(Forward):
    """A Forward that normalizes each whole row of x as it arrives, when statistics are known."""

    __slots__ = ("_is_arriving",)

    call: StreamCall

    async def receive(self, overwritable: pb.Tensor | None) -> None:
        request, x = self.request, self.input
        has_statistics = not request.training if self.session else request.HasField("mean")
        is_by_row = has_statistics and x.layout.outer > 1 and not request.HasField("mask")
        await self.call.admit(x.scratch, x.spec.result, overwritable)
        last = overwritable if is_by_row and not self.is_sampled else None
        self._is_arriving = await self.call.receive_except(last)

    async def normalize(
        self, mean: Vector | None, variance: Vector | None, state: State | None
    ) -> Normalized:
        if not self._is_arriving:
            return await super().normalize(mean, variance, state)
        x, options = self.input, self.options(mean, variance, state)
        options |= {k: np.ravel(v) for k, v in options.items() if isinstance(v, np.ndarray)}
        rows = x.spec.raw(x.x).view(x.spec.dtype).reshape(-1, x.layout.channels, x.layout.inner)
        send, done = self.call.sender(self.response.y, x.x, x.spec), 0
        while done < len(rows):
            if (whole := await self.call.receive_more() // rows[0].nbytes) > done:
                run = rows[done:whole]
                kernel = functools.partial(
                    kernels.forward, run, out=run, device=x.device, **options
                )
                result = await self.services.executor.run(x.device, run.nbytes, kernel)
                send(whole * rows[0].nbytes)
                done = whole
        return result


async def _forward(
    services: Services, call: CallContext, request: pb.ForwardRequest, response: pb.ForwardResponse
) -> Later:
    return await _RowForward(services, call, request, response).start()


STREAM_METHODS = METHODS | {"forward": dataclasses.replace(METHODS["forward"], handler=_forward)}
"""The method table as a stream uses it."""
