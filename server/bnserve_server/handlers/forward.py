"""The Forward handler. It drives the rules in `bnserve_kernels.step` with kernels and the store."""

import functools
from time import perf_counter
from typing import Any

import bnserve_kernels as kernels
from bnserve_kernels import running, step
from bnserve_kernels.arrays import Vector
from bnserve_kernels.errors import InvalidArgument, ResourceExhausted
from bnserve_kernels.results import Moments, Normalized, reshaped
from bnserve_kernels.running import State
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import inputs
from bnserve_server.services import Services
from bnserve_server.state.updates import Pending


def writes(request: pb.ForwardRequest) -> bool:
    """Say whether a Forward needs a read-write token."""
    return request.keep or (request.HasField("session") and _mode(request).commits)


async def forward(
    services: Services, call: CallContext, request: pb.ForwardRequest, response: pb.ForwardResponse
) -> Later:
    return await Forward(services, call, request, response).start()


class Forward:
    """One Forward, from its request to its response."""

    __slots__ = (
        "call",
        "input",
        "is_sampled",
        "mode",
        "request",
        "response",
        "services",
        "session",
    )

    input: inputs.Input
    mode: step.Mode

    def __init__(
        self,
        services: Services,
        call: CallContext,
        request: pb.ForwardRequest,
        response: pb.ForwardResponse,
    ) -> None:
        self.services, self.call, self.request, self.response = services, call, request, response
        self.session: Record | None = None
        self.is_sampled = False
        """Whether this inference is measured for drift."""

    async def start(self) -> Later:
        """Check the request, receive x, and run as far as the commit, if there is one."""
        services, request = self.services, self.request
        if request.HasField("session"):
            self.session = await services.sessions.get(request.session)
        session = self.session
        _check(request, session)
        self.mode = mode = _mode(request)
        self.input = x = inputs.Input(services, self.call, request, session)
        if session and not (mode.training or mode.commits):
            running.require_primed(session, session.state)  # Before x is sent in vain.
            self.is_sampled = services.drift.is_due(session)
        may_reuse_x = not (request.keep or x.is_rearranged or (session and mode.commits))
        await self.receive(request.x if may_reuse_x else None)

        if session is None:
            self._respond(await self.normalize(x.vector("mean"), x.vector("variance"), None), None)
            return None
        if self.is_sampled:
            began = perf_counter()
            services.drift.record(session, await x.reduce(kernels.moments), perf_counter() - began)
        if mode.commits:
            self.options(None, None, None)  # Nothing may be refused once the write is queued.
            await x.upload()
        is_in_place = mode.commits and self.call.writes_over(request.x)
        return await self._drive(session, step.forward(session, session.state, mode, is_in_place))

    async def receive(self, overwritable: pb.Tensor | None) -> None:
        """Reserve the call's memory, and receive its tensors."""
        await self.call.admit(self.input.scratch, self.input.spec.result, overwritable)
        await self.call.receive()

    async def normalize(
        self, mean: Vector | None, variance: Vector | None, state: State | None
    ) -> Normalized:
        """Compute y, and put it in the response."""
        x, options = self.input, self.options(mean, variance, state)
        if self.request.keep:
            await x.upload()
        result = await x.run(kernels.forward, out=x.output(), **options)
        self.call.writer.put(self.response.y, result.y)
        return result

    def options(
        self, mean: Vector | None, variance: Vector | None, state: State | None
    ) -> dict[str, Any]:
        """Return the kernel's keywords. The request's scale and bias come before the state's."""
        epsilon, epsilon_outside = self._formula()
        return {
            "mean": mean,
            "variance": variance,
            "scale": self.input.vector("scale", state.scale if state else None),
            "bias": self.input.vector("bias", state.bias if state else None),
            "epsilon": epsilon,
            "epsilon_outside": epsilon_outside,
        }

    async def _drive(self, session: Record, steps: step.Steps, answer: Any = None) -> Later:
        """Run the steps to their end or to a commit. At a commit, return the rest as a `Later`."""
        while True:
            try:
                work = steps.send(answer)
            except StopIteration as end:
                self._respond(*end.value)
                return None
            if isinstance(work, step.Commit):
                pending = self._queue(session, reshaped(work.batch, session.settings.channels))
                return functools.partial(self._resume, session, steps, pending)
            if isinstance(work, step.Measure):
                answer = await self.input.reduce(kernels.moments)
                continue
            used, state = work
            mean, variance = (used.mean, used.variance) if used else (None, None)
            try:
                answer = await self.normalize(mean, variance, state)
            except ResourceExhausted:
                if not self.response.HasField("update"):
                    raise
                self.input.move_to_cpu()  # The batch has counted, so a full GPU must not fail it.
                answer = await self.normalize(mean, variance, state)

    def _queue(self, session: Record, batch: Moments) -> Pending:
        """Queue the batch's update, or its arrival at a sync round."""
        request, updates = self.request, self.services.updates
        if self.mode.is_synced:
            self.input.release()
            return updates.submit_synced(
                self.call, request, session, batch, updates=self.mode.updates
            )
        needed = [name for name in ("scale", "bias") if not request.HasField(name)]
        needed += () if self.mode.training else ("mean", "variance")
        return updates.submit(self.call, request, session, batch, needed=needed)

    async def _resume(self, session: Record, steps: step.Steps, pending: Pending) -> None:
        outcome = await pending()
        self.response.update.CopyFrom(update := outcome.update)
        done = step.Committed(outcome.batch, outcome.state, update.version, update.updated)
        await self._drive(session, steps, done)

    def _formula(self) -> tuple[float, bool]:
        if self.session:
            return self.session.settings.epsilon, self.session.settings.epsilon_outside
        return inputs.epsilon(self.request), self.request.epsilon_outside

    def _respond(self, result: Normalized, state: State | None) -> None:
        """Complete the response, and keep x for Backward if that was asked for."""
        request, response, x = self.request, self.response, self.input
        if state:
            response.update.version = result.version
        is_known = request.HasField("known_version") and request.known_version == result.version
        if not (state and is_known) or self.mode.training or self.mode.commits:
            message, put = response.statistics, self.call.writer.put
            put(message.mean, x.shaped(result.mean))
            put(message.variance, x.shaped(result.variance))
            put(message.inv_std, x.shaped(result.inv_std))
            if state and not request.HasField("scale"):
                put(message.scale, x.shaped(state.scale))
            values.put_count(self.call.writer, message.count, x.shaped(result.count))
            values.put_axes(message.axes, x.layout.axes)
            message.epsilon, message.epsilon_outside = self._formula()
        if request.keep and (x.device == "cuda" or not self.call.is_shared(request.x)):
            self.call.release(x.spec.nbytes)
            response.kept = self.services.kept.add(
                x.x, self.call.caller.scope, self.call.kept_handles
            )


def _mode(request: pb.ForwardRequest) -> step.Mode:
    update = request.update if request.HasField("update") else None
    return step.Mode.of(request.training, update, request.HasField("sync"))


def _check(request: pb.ForwardRequest, session: Record | None) -> None:
    has = request.HasField
    if session:
        if has("mean") or has("variance") or has("epsilon") or request.epsilon_outside:
            raise InvalidArgument(
                "mean, variance and epsilon: leave them out, as a session has its own"
            )
    elif request.update or has("sync"):
        raise InvalidArgument("session: name one, as update and sync need a session")
    elif request.training and has("mean"):
        raise InvalidArgument("mean: leave it out in training, which uses the batch's own")
