"""One call on a stream, and its reply."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bnserve_kernels.arrays import Array, Shape, Vector
from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames
from bnserve_protos.wire.tensors import INLINE_BYTES, Spec, StreamWriter, spec_of
from bnserve_server import limits
from bnserve_server.callers import Caller
from bnserve_server.context import CallContext
from bnserve_server.observability import records
from bnserve_server.observability.records import RECEIVE, SEND, CallRecord
from bnserve_server.observability.series import Labels
from bnserve_server.rpc.inbox import Inbox
from bnserve_server.rpc.outbox import Outbox
from bnserve_server.rpc.shared_memory import SharedMemory
from bnserve_server.services import Services

_BYTES_PER_ATTACHMENT = 512


class StreamState(NamedTuple):
    """The parts of a stream that its calls work with."""

    services: Services
    inbox: Inbox
    outbox: Outbox
    shared: SharedMemory
    kept: set[bytes]
    unanswered: set["Reply"]
    record: CallRecord
    """That of the stream itself."""

    def new_record(
        self, labels: Labels, caller: Caller, calls: Sequence[pb.Call], began: float = 0.0
    ) -> CallRecord:
        """Make the record of `calls`. One that names no trace belongs to that of the stream."""
        phases, stream = self.services.metrics.phases, self.record
        record = CallRecord(phases, labels, stream.peer, caller.name, began)
        if stream.traces:
            record.set_traces([dict(call.trace_context) or stream.traces[0] for call in calls])
        return record


class StreamCall(CallContext):
    """The context of a call whose tensors come inline, in chunks or in shared memory."""

    __slots__ = (
        "_filled",
        "_is_last",
        "_message",
        "_missing",
        "_output",
        "_overwritable",
        "_stream",
    )

    writer: "_Sender"

    def __init__(
        self, stream: StreamState, message: pb.Call, is_last: bool, caller: Caller
    ) -> None:
        services = stream.services
        timeout = services.config.stall_seconds
        CallContext.__init__(self, services.budget, services.metrics, caller, timeout)
        self.kept_handles = stream.kept
        self.writer = _Sender(stream.outbox, message.id)
        self._stream, self._message, self._is_last = stream, message, is_last
        self._missing: deque[int] | None = None
        """The attachments that have yet to arrive, of which the first has `_filled` bytes."""
        self._filled = 0
        self._overwritable: int | None = None
        self._output: Array | None = None

    @property
    def number(self) -> pb.WriteNumber | None:
        return self._message.write if self._message.HasField("write") else None

    @property
    def method(self) -> str:
        return self._message.WhichOneof("request") or ""

    def release(self, nbytes: int | None = None) -> None:
        if nbytes is None and self._output is not None:
            self._output = None
            self.writer.use_shared_output(None)
        CallContext.release(self, nbytes)

    async def admit(
        self, scratch: int = 0, output: Spec | None = None, overwritable: pb.Tensor | None = None
    ) -> None:
        places = self._message.attachments[:]
        if output and self._message.HasField("output"):
            self._output = self._place_output(output)
        elif (
            overwritable
            and overwritable.HasField("attachment")
            and not self.is_shared(overwritable)
        ):
            self._overwritable = overwritable.attachment
        elif output:
            scratch += 3 * output.nbytes if not places else output.nbytes
        config = self._stream.services.config
        chunked: deque[int] = deque()
        for index, place in enumerate(places):
            if (size := place.size) > config.max_tensor_bytes:
                raise limits.exceeded(config, "max_tensor_bytes", f"an attachment of {size} bytes")
            scratch += _BYTES_PER_ATTACHMENT
            if size and not place.HasField("shared_offset"):
                scratch += size
                chunked.append(index)
        if chunked and not self._is_last:
            raise InvalidArgument("attachments: a call with chunks must be the last of its frame")
        await self.reserve(scratch)
        self.attachments, self._missing = list(map(self._place, places)), chunked

    async def admit_reply(self, nbytes: int) -> None:
        """Reserve nothing, as chunks are cut from the arrays themselves."""

    def vector(self, name: str, message: pb.Tensor, channels: Shape) -> Vector:
        # What has not arrived yet holds whatever an earlier call left in the buffer.
        if self._missing and message.HasField("attachment") and message.attachment in self._missing:
            raise invalid(name, "an attachment of its own", "the attachment of x")
        return CallContext.vector(self, name, message, channels)

    async def receive(self) -> None:
        if self._missing:
            await self.receive_except(None)

    async def receive_except(self, streamed: pb.Tensor | None) -> bool:
        """Receive the inputs. Return True if `streamed` is still arriving, for `receive_more`."""
        if not (missing := self._missing):
            return False
        last = missing[-1]
        is_streamed = streamed is not None and self._overwritable == streamed.attachment == last
        if len(missing) > is_streamed:
            with records.phase(RECEIVE):
                while len(missing) > is_streamed:
                    await self._take_chunk(missing)
        return is_streamed

    async def receive_more(self) -> int:
        """Wait for more of the last input, and return how many of its bytes are here."""
        assert self._missing
        self._stream.outbox.flush()  # The rows that were just normalized are still in the cache.
        with records.phase(RECEIVE):
            return await self._take_chunk(self._missing)

    def is_shared(self, message: pb.Tensor) -> bool:
        places = self._message.attachments
        return (
            message.HasField("attachment")
            and message.attachment < len(places)
            and places[message.attachment].HasField("shared_offset")
        )

    def writes_over(self, message: pb.Tensor) -> bool:
        if self._output is None or not self.is_shared(message):
            return False
        return np.may_share_memory(self._output, self.attachments[message.attachment])

    def output(self, spec: Spec) -> Array | None:
        if self._output is None and self._overwritable is not None:
            self._output = self.take("input", pb.Tensor(attachment=self._overwritable), spec)
        elif self._output is None and spec.nbytes > INLINE_BYTES:
            self._output = spec.view(self._budget.buffers.take(spec.nbytes))
        return self._output

    def sender(self, message: pb.Tensor, array: Array, spec: Spec) -> Callable[[int], None]:
        """Return a function that sends `array`, the output, up to a given byte."""
        message.MergeFromString(spec.header)
        message.attachment, send = self.writer.begin(spec.raw(array))
        return send

    def _window(self) -> int:
        return 0 if self._stream.inbox.is_direct else self._budget.window

    def _place(self, place: pb.Attachment) -> Array:
        if not place.HasField("shared_offset"):
            return self._budget.buffers.take(place.size)
        view = self._stream.shared.view("attachments", place)
        self._metrics.bytes["shared_memory", "received"] += place.size
        return view

    def _place_output(self, spec: Spec) -> Array:
        place = self._message.output
        if place.size != spec.nbytes or not place.HasField("shared_offset"):
            raise invalid("output", f"{spec.nbytes} bytes of shared memory", f"{place.size} bytes")
        output = spec.view(self._stream.shared.view("output", place))
        self.writer.use_shared_output(output)
        self._metrics.bytes["shared_memory", "sent"] += place.size
        return output

    async def _take_chunk(self, missing: deque[int]) -> int:
        buffer = self.attachments[missing[0]]
        self._filled += await self._stream.inbox.read_chunk(buffer.data[self._filled :])
        end = self._filled
        if end == len(buffer):
            missing.popleft()
            self._filled = 0
        return end


class _Sender(StreamWriter):
    """Writes a call's output tensors. Large ones leave at once, ahead of the reply."""

    __slots__ = ("_id", "_outbox", "_shared_output", "count", "inlined")

    def __init__(self, outbox: Outbox, id: int) -> None:
        self._outbox, self._id = outbox, id
        self.count = self.inlined = 0
        self._shared_output: Array | None = None

    def use_shared_output(self, output: Array | None) -> None:
        """Make `output`, which is in shared memory, attachment 0. None lets go of it."""
        self._shared_output = output
        if output is not None:
            self.count = 1

    def put(self, message: pb.Tensor, array: Array) -> None:
        message.Clear()
        if array is self._shared_output:
            message.MergeFromString(spec_of(array).header)
            message.attachment = 0
        else:
            StreamWriter.put(self, message, array)

    def attach(self, array: Array, spec: Spec) -> int:
        index, send = self.begin(spec.raw(array))
        send(spec.nbytes)
        return index

    def begin(self, raw: Array) -> tuple[int, Callable[[int], None]]:
        """Return a new attachment's index, and a function that sends it up to a given byte."""
        sent = 0

        def send(end: int) -> None:
            nonlocal sent
            for chunk in frames.chunks(raw[sent:end], self._outbox.chunk_bytes):
                head = pb.StreamResponse(chunk_id=self._id, attachment_size=0 if sent else len(raw))
                self._outbox.add(head.SerializeToString(), chunk)
                sent += len(chunk)

        self.count += 1
        return self.count - 1, send


class Reply:
    """Tracks a call from its start until its reply has left, and then reports it."""

    __slots__ = ("_is_counted", "_record", "_stream", "call", "message")

    def __init__(
        self, stream: StreamState, call: StreamCall, record: CallRecord, id: int, is_counted: bool
    ) -> None:
        self.call, self.message = call, pb.Reply(id=id)
        self._stream, self._record, self._is_counted = stream, record, is_counted
        stream.unanswered.add(self)
        if is_counted:
            stream.services.metrics.started[record.labels] += 1

    def send(self, flush: bool = False) -> None:
        self._record.begin(SEND)
        part = frames.item(self.message.SerializeToString())
        self._stream.outbox.add(part, None, self.finish, flush)

    def fail(self, cause: Exception) -> None:
        error = self._stream.services.calls.fail(self._record, cause)
        self.message.failure.CopyFrom(errors.to_failure(error))
        self.send()

    def finish(self, sent: bool) -> None:
        """Free the call's memory and report it, as its reply has been sent or dropped."""
        self._stream.unanswered.discard(self)
        self.call.release()
        if self._is_counted:
            self._stream.services.calls.finish(self._record, sent)
