"""The fast path for an inference that repeats an earlier one with other elements.

The first such request takes the general path, which checks everything that the rest have in common
with it. Small ones that sit together in a frame then share one kernel. Inference works element by
element, so each gets the bits that it would have got alone.
"""

import functools
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

import bnserve_kernels as kernels
from bnserve_kernels.arrays import Array, DType
from bnserve_kernels.errors import Error
from bnserve_kernels.results import reshaped
from bnserve_protos import v1 as pb
from bnserve_protos.wire import frames, tensors
from bnserve_protos.wire.values import Record
from bnserve_server.callers import Caller
from bnserve_server.context import CallContext
from bnserve_server.executor import INLINE_KERNEL_BYTES
from bnserve_server.handlers import inputs
from bnserve_server.observability.records import KERNEL, RECEIVE, SEND
from bnserve_server.rpc.methods import BATCH_NORM
from bnserve_server.rpc.stream_call import StreamState
from bnserve_server.services import Services

_LABELS = "bidi_stream", BATCH_NORM, "Forward"
_PLAIN = ["x", "session", "known_version"]
_MOST_BYTES = 1 << 20
"""The largest x that takes this path inline or in a chunk. A larger one is answered by rows."""
_MOST_TEMPLATES, _MOST_KEY_BYTES, _LONGEST_RUN = 4096, 2048, 256


class _Template(NamedTuple):
    """What the repeats of one inference have in common."""

    model: str
    session_id: str
    dtype: DType
    shape: tuple[int, int, int]
    """x as (outer, channels, inner)."""
    nbytes: int
    is_inline: bool
    reply: bytes
    """The serialized reply, without its id or the elements of an inline y, which would end it."""


class FastInference:
    """Learns inferences from the general path, and answers their repeats."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._templates: dict[bytes, _Template] = {}
        """Keyed by the serialized request without the elements of x."""
        self._kernel_began = 0.0
        """When the latest kernel started."""

    def learn(
        self, call: CallContext, request: pb.ForwardRequest, response: pb.ForwardResponse
    ) -> None:
        """Remember an inference that the general path has answered, if it is a plain one."""
        nbytes = tensors.described("x", request.x).nbytes
        if not (0 < nbytes <= (INLINE_KERNEL_BYTES if call.is_shared(request.x) else _MOST_BYTES)):
            return
        if response.HasField("statistics") or [f.name for f, _ in request.ListFields()] != _PLAIN:
            return
        if (session := self._session(request)) is None:
            return
        try:
            x = inputs.Input(self._services, call, request, session)
        except Error:
            return  # Another session has taken the name meanwhile.
        spec, layout, (key, data) = x.spec, x.layout, _split(request)
        if x.is_rearranged or x.device != "cpu" or len(key) > _MOST_KEY_BYTES:
            return
        if len(self._templates) >= _MOST_TEMPLATES:
            self._templates.clear()
        y = pb.Tensor.FromString(spec.header)
        if data:
            y.data = data
        else:
            y.attachment = 0
        parts = pb.ForwardResponse(update=response.update), pb.ForwardResponse(y=y)
        reply = b"".join(pb.Reply(forward=part).SerializeToString() for part in parts)
        shape = layout.outer, layout.channels, layout.inner
        self._templates[key] = _Template(
            session.model,
            session.id,
            spec.dtype,
            shape,
            spec.nbytes,
            bool(data),
            reply[: len(reply) - len(data)],
        )

    async def answer(
        self, stream: StreamState, caller: Caller, calls: Sequence[pb.Call], start: int
    ) -> int:
        """Answer calls from `start` on that repeat a known inference, and return how many."""
        began, request = perf_counter(), calls[start].forward
        key, data = _split(request)
        template = self._templates.get(key)
        if not (template and template.is_inline == bool(data) and caller.scope.has(template.model)):
            return 0
        session = self._session(request)
        if not (session and session.id == template.session_id):
            return 0
        run: list[bytes] = _run_of(calls, start, key, template.nbytes) if data else [data]
        reserved = template.nbytes * (4 * len(run) if data else 1)
        if not (run and self._services.budget.try_reserve(reserved)):
            return 0
        answered = calls[start : start + len(run)]
        try:
            if data:
                part = self._inline(template, session, answered, run)
            else:
                part = await self._attached(stream, template, session, calls, start)
        except BaseException:
            self._services.budget.release(reserved)
            raise
        if not part:
            self._services.budget.release(reserved)
            return 0
        self._services.metrics.started[_LABELS] += len(run)
        times = began, self._kernel_began, perf_counter()
        on_done = functools.partial(
            self._finish, stream, caller, session.model, answered, reserved, times
        )
        stream.outbox.add(part, None, on_done, flush=start + len(run) == len(calls))
        return len(run)

    def _session(self, request: pb.ForwardRequest) -> Record | None:
        """Return the request's session if that is cached at the version that the client knows."""
        session = self._services.sessions.fresh(request.session)
        return session if session and session.state.version == request.known_version else None

    def _inline(
        self, template: _Template, session: Record, calls: Sequence[pb.Call], run: list[bytes]
    ) -> bytes:
        x = np.frombuffer(b"".join(run), template.dtype).reshape(-1, *template.shape[1:])
        y = self._infer(session, x, template.shape[0], None).tobytes()
        size = template.nbytes
        return b"".join(
            [
                _reply(call.id, template.reply + y[index * size : (index + 1) * size])
                for index, call in enumerate(calls)
            ]
        )

    async def _attached(
        self,
        stream: StreamState,
        template: _Template,
        session: Record,
        calls: Sequence[pb.Call],
        at: int,
    ) -> bytes:
        """Answer a call whose x is in shared memory or in this frame's chunk. Empty if neither."""
        call, size, metrics = calls[at], template.nbytes, self._services.metrics
        places, output = call.attachments, call.output
        if len(places) != 1 or (place := places[0]).size != size:
            return b""
        if not place.HasField("shared_offset"):
            if call.HasField("output") or at + 1 < len(calls) or stream.inbox.chunk_left != size:
                return b""
            x = y = self._services.budget.buffers.take(size)
            await stream.inbox.read_chunk(x.data)
            self._normalize(template, session, x, y)
            head = pb.StreamResponse(chunk_id=call.id, attachment_size=size)
            stream.outbox.add(head.SerializeToString(), y.data)
        elif output.size == size and output.HasField("shared_offset"):
            try:
                x = stream.shared.view("attachments", place)
                y = stream.shared.view("output", output)
            except Error:
                return b""
            self._normalize(template, session, x, y)
            metrics.bytes["shared_memory", "received"] += size
            metrics.bytes["shared_memory", "sent"] += size
        else:
            return b""
        return _reply(call.id, template.reply)

    def _normalize(self, template: _Template, session: Record, x: Array, y: Array) -> None:
        rows, out = (np.ndarray(template.shape, template.dtype, raw) for raw in (x, y))
        self._infer(session, rows, template.shape[0], out)

    def _infer(self, session: Record, x: Array, outer: int, out: Array | None) -> Array:
        """Normalize small batches, held as (batches·outer, channels, inner)."""
        self._kernel_began, drift = perf_counter(), self._services.drift
        state, settings = session.state, session.settings
        if drift.is_due(session):
            batch = reshaped(kernels.moments(x[:outer]), settings.channels)
            drift.record(session, batch, perf_counter() - self._kernel_began)
        vectors = state.mean, state.variance, state.scale, state.bias
        mean, variance, scale, bias = vectors if state.mean.ndim == 1 else map(np.ravel, vectors)
        return kernels.forward(
            x,
            mean=mean,
            variance=variance,
            scale=scale,
            bias=bias,
            epsilon=settings.epsilon,
            epsilon_outside=settings.epsilon_outside,
            out=out,
        ).y

    def _finish(
        self,
        stream: StreamState,
        caller: Caller,
        model: str,
        calls: Sequence[pb.Call],
        reserved: int,
        times: tuple[float, float, float],
        sent: bool,
    ) -> None:
        """Report the calls. A record costs a few percent, so only a log or a span gets one."""
        services, now, (began, received, ready) = self._services, perf_counter(), times
        services.budget.release(reserved)
        if sent and now - began <= services.calls.unremarkable_seconds:
            services.calls.count(_LABELS, model, "OK", now - began, len(calls))
            services.metrics.phases.observe(KERNEL, ready - received)
            services.metrics.phases.observe(SEND, now - ready)
            return
        record = stream.new_record(_LABELS, caller, calls, began)
        record.set_model(model)
        if any(not place.HasField("shared_offset") for place in calls[0].attachments):
            record.begin(RECEIVE, began).end(received)
        record.begin(KERNEL, received).end(ready)
        record.begin(SEND, ready)
        services.calls.finish(record, sent, len(calls))


def _split(request: pb.ForwardRequest) -> tuple[bytes, bytes]:
    """Return the request's key, and the elements of x if they are inline."""
    x = request.x
    if not (data := x.data):
        return request.SerializeToString(), data
    x.data = b""
    key = request.SerializeToString()
    x.data = data
    return key, data


def _run_of(calls: Sequence[pb.Call], start: int, key: bytes, nbytes: int) -> list[bytes]:
    """Return the inline elements of the calls from `start` on, for as long as they have `key`."""
    run: list[bytes] = []
    for call in calls[start : start + min(_LONGEST_RUN, _MOST_BYTES // nbytes)]:
        other, data = _split(call.forward) if run else (key, call.forward.x.data)
        if other != key or len(data) != nbytes or call.attachments or call.HasField("output"):
            break
        run.append(data)
    return run


def _reply(id: int, rest: bytes) -> bytes:
    return frames.item(pb.Reply(id=id).SerializeToString() + rest)
