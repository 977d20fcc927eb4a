"""Forward: moments → update → normalize, leaving out what a call does not need."""

import functools
from time import perf_counter
from typing import Any

import numpy as np

import bnserve_kernels as kernels
from bnserve_kernels import running
from bnserve_kernels.arrays import Array, Vector
from bnserve_kernels.errors import ResourceExhausted, invalid
from bnserve_kernels.results import Count, Moments, Normalized, reshaped
from bnserve_kernels.running import State
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record
from bnserve_server.core import Core
from bnserve_server.exchange import Exchange, Later
from bnserve_server.metrics import KERNEL
from bnserve_server.operations import inputs
from bnserve_server.updates import Pending


def writes(request: pb.ForwardRequest) -> bool:
    updates = _updates(request) and request.HasField("session")
    return updates or request.keep or request.HasField("sync")


async def forward(
    core: Core, call: Exchange, request: pb.ForwardRequest, response: pb.ForwardResponse
) -> Later:
    session = await core.sessions.get(request.session) if request.HasField("session") else None
    job = _Forward(core, call, request, response, session)
    if session is None:
        await job.stateless()
    elif _updates(request) or request.HasField("sync"):
        return await job.begin_update(session)
    else:
        await job.read_only(session)
    return None


class _Forward:
    __slots__ = ("call", "core", "epsilon", "input", "outside", "request", "response")

    def __init__(
        self,
        core: Core,
        call: Exchange,
        request: pb.ForwardRequest,
        response: pb.ForwardResponse,
        session: Record | None,
    ) -> None:
        self.core, self.call, self.request, self.response = core, call, request, response
        _check(request, session)
        self.input = inputs.Input(core, call, request, inputs.spec(core, "x", request.x), session)
        if session is None:
            self.epsilon, self.outside = inputs.epsilon(request), request.epsilon_outside
        else:
            self.epsilon, self.outside = session.settings.epsilon, session.settings.epsilon_outside

    async def stateless(self) -> None:
        arriving = await self._admit(piecewise=self.request.HasField("mean"))
        mean, variance = self.input.vector("mean"), self.input.vector("variance")
        result = await self._normalize(mean, variance, None, arriving)
        self._describe(result, result.count, None)
        self._keep()

    async def read_only(self, session: Record) -> None:
        """Inference, or the batch's own statistics with no update."""
        request, state = self.request, session.state
        if request.training:
            await self._admit()
            result = await self._normalize(None, None, state)
        else:
            values.require_primed(session, state)
            sampled = self.core.drift.is_due(session)
            arriving = await self._admit(piecewise=not sampled)
            if sampled:
                began = perf_counter()
                batch = await self.input.reduce(kernels.moments, session)
                self.core.drift.record(session, batch, perf_counter() - began)
            result = await self._normalize(state.mean, state.variance, state, arriving)
        self.response.update.version = state.version
        known = request.HasField("known_version") and request.known_version == state.version
        if request.training or not known:
            self._describe(result, result.count, state)
        self._keep()

    async def begin_update(self, session: Record) -> Later:
        """Where it can, this makes y first, to be on its way while the commit is."""
        request, x, updates = self.request, self.input, self.core.updates
        synced, early = request.HasField("sync"), None
        await self._admit(overwrite=False)
        await x.settle()
        if request.training and not synced and not self.call.writes_over(request.x):
            early = await self._normalize(None, None, session.state)
            batch = reshaped(
                Moments(early.count, early.mean, early.variance), session.settings.channels
            )
        else:
            self.options(None, None, None)  # Nothing may be refused once the write is queued.
            batch = await x.reduce(kernels.moments, session)
        if synced:
            x.let_go()
            pending = updates.together(
                self.call, request, session, batch, updates=_updates(request)
            )
        else:
            needed = [name for name in ("scale", "bias") if not request.HasField(name)]
            needed += () if request.training else ("mean", "variance")
            pending = updates.alone(self.call, request, session, batch, needed=needed)
        return functools.partial(self._finish_update, session, pending, early)

    async def _finish_update(
        self, session: Record, pending: Pending, result: Normalized | None
    ) -> None:
        outcome = await pending()
        batch, state = outcome.batch, outcome.state
        if not self.request.training:
            if np.any(batch.count):
                values.require_primed(session, state, batch)
            result = await self._normalize_surely(state.mean, state.variance, state)
        elif result is None or not running.same_affine(session.state, state):
            result = await self._normalize_surely(batch.mean, batch.variance, state)
        self.response.update.CopyFrom(outcome.update)
        self._describe(result, batch.count if self.request.training else 0, state)
        self._keep()

    async def _admit(self, piecewise: bool = False, overwrite: bool = True) -> bool:
        """Wait for the inputs. True if x is still arriving, and can be normalized as it does."""
        request, x = self.request, self.input
        spare = request.x if overwrite and not request.keep and not x.is_rearranged else None
        await self.call.admit(x.working, x.spec.result, spare)
        piecewise = piecewise and x.layout.outer > 1 and not request.HasField("mask")
        return await self.call.receive(but=spare if piecewise else None)

    def options(
        self, mean: Vector | None, variance: Vector | None, state: State | None
    ) -> dict[str, Any]:
        return {
            "mean": mean,
            "variance": variance,
            "scale": self.input.vector("scale", state.scale if state else None),
            "bias": self.input.vector("bias", state.bias if state else None),
            "epsilon": self.epsilon,
            "epsilon_outside": self.outside,
        }

    async def _normalize(
        self,
        mean: Vector | None,
        variance: Vector | None,
        state: State | None,
        arriving: bool = False,
    ) -> Normalized:
        x, options = self.input, self.options(mean, variance, state)
        if arriving:
            return await self._normalize_rows(options)
        if self.request.keep:
            await x.settle()
        result = await x.run(kernels.forward, out=x.output(), **options)
        self.call.writer.put(self.response.y, result.y)
        return result

    async def _normalize_surely(self, mean: Vector, variance: Vector, state: State) -> Normalized:
        """The batch is counted by now, so a full GPU must not fail the call."""
        try:
            return await self._normalize(mean, variance, state)
        except ResourceExhausted:
            self.input.let_go()
            self.input.device = "cpu"
            return await self._normalize(mean, variance, state)

    async def _normalize_rows(self, options: dict[str, Any]) -> Normalized:
        """Answer each run of whole rows as it arrives, in place."""
        x = self.input
        rows, send = x.rows(x.spec.raw(x.x)), self.call.sender(self.response.y, x.x, x.spec)
        done = 0
        while done < len(rows):
            if (whole := await self.call.advance() // rows[0].nbytes) > done:
                result = await x.normalize_rows(rows[done:whole], options)
                send(whole * rows[0].nbytes)
                done = whole
        return result

    def _describe(self, result: Normalized, count: Count, state: State | None) -> None:
        message, put, shaped = self.response.statistics, self.call.writer.put, self.input.shaped
        put(message.mean, shaped(result.mean))
        put(message.variance, shaped(result.variance))
        put(message.inv_std, shaped(result.inv_std))
        if state and not self.request.HasField("scale"):
            put(message.scale, shaped(state.scale))
        values.put_count(self.call.writer, message.count, shaped(count))
        values.put_axes(message.axes, self.input.layout.axes)
        message.epsilon, message.epsilon_outside = self.epsilon, self.outside

    def _keep(self) -> None:
        x = self.input
        if self.request.keep and (x.device == "cuda" or not self.call.is_shared(self.request.x)):
            self.call.release(x.spec.nbytes)
            self.response.kept = self.core.kept.add(x.x, self.call.owner)


def infer_rows(core: Core, session: Record, x: Array, outer: int, out: Array | None) -> Array:
    """Run a checked inference on small batches, held as (batches·outer, channels, inner)."""
    began, state, settings = perf_counter(), session.state, session.settings
    if core.drift.is_due(session):
        batch = reshaped(kernels.moments(x[:outer]), settings.channels)
        core.drift.record(session, batch, perf_counter() - began)
    vectors = state.mean, state.variance, state.scale, state.bias
    mean, variance, scale, bias = vectors if state.mean.ndim == 1 else map(np.ravel, vectors)
    y = kernels.forward(
        x,
        mean=mean,
        variance=variance,
        scale=scale,
        bias=bias,
        epsilon=settings.epsilon,
        epsilon_outside=settings.epsilon_outside,
        out=out,
    ).y
    core.metrics.phases.observe(KERNEL, perf_counter() - began)
    return y


def _updates(request: pb.ForwardRequest) -> bool:
    return request.update if request.HasField("update") else request.training


def _check(request: pb.ForwardRequest, session: Record | None) -> None:
    has = request.HasField
    if session:
        if has("mean") or has("variance") or has("epsilon") or request.epsilon_outside:
            raise invalid("mean, variance and epsilon", "none, as the session has its own", "some")
        if has("sync") and not (request.training or request.update):
            raise invalid("sync", "training or update with it", "inference")
    elif request.update or has("sync"):
        raise invalid("session", "one, for update or sync", None)
    elif request.training and has("mean"):
        raise invalid("mean", "none in training, which uses the batch's own", "one")
