"""A Stream driven frame by frame, for what the client would never send."""

import contextlib
import io
import math
import os
import queue
import threading
from pathlib import Path

import grpc
import numpy as np

from bnserve_protos import v1 as pb
from bnserve_protos.wire import shared_memory
from bnserve_protos.wire.channel import STREAM_METHOD
from bnserve_protos.wire.shared_memory import FRAME_LENGTH

MiB = 1 << 20
CARRIERS = ("grpc", "pipes")


def channel(server):
    """A connection of its own, whose small fixed window soon fills if nobody reads."""
    options = {
        "grpc.use_local_subchannel_pool": 1,
        "grpc.http2.bdp_probe": 0,
        "grpc.max_receive_message_length": -1,
    }
    return grpc.insecure_channel(server.address, list(options.items()))


def dtype_code(dtype):
    return pb.DType.Value(f"D_TYPE_{np.dtype(dtype).name.upper()}")


def inline(array):
    array = np.asarray(array)
    return pb.Tensor(dtype=dtype_code(array.dtype), shape=array.shape, data=array.tobytes())


def attached(shape, dtype=np.float32):
    return pb.Tensor(dtype=dtype_code(dtype), shape=shape, attachment=0)


def chunked_forward(shape, **fields):
    """A Forward whose float32 x is to follow in chunks."""
    request = pb.ForwardRequest(x=attached(shape), **fields)
    return pb.Call(id=1, forward=request, attachments=[pb.Attachment(size=4 * np.prod(shape))])


def reserved(server):
    """The bytes of the budget that calls in flight have."""
    return server.metric("bnserve_memory_used_bytes", use="calls")


class RawStream:
    """Sending never blocks. With the `carrier` "pipes" it moves there as soon as it is open."""

    def __init__(self, channel, carrier="grpc", path=STREAM_METHOD, **options):
        self._frames = self._lifeline = queue.SimpleQueue()
        method = channel.stream_stream(path, None, pb.StreamResponse.FromString)
        self.rpc = self._responses = method(iter(self._frames.get, None), **options)
        self.ends = None
        if carrier == "pipes":
            self._move_to_pipes()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.rpc.cancel()
        self._frames.put(None)
        self._lifeline.put(None)
        if self.ends:
            for end in self.ends:
                end.close()

    def send(self, *calls, **fields):
        self.send_bytes(pb.StreamRequest(calls=calls, **fields).SerializeToString())

    def send_bytes(self, frame, length=None):
        """In a pipe a frame can claim another `length` than it has."""
        is_piped = self._frames is not self._lifeline
        self._frames.put(FRAME_LENGTH.pack(length or len(frame)) + frame if is_piped else frame)

    def send_chunks(self, data):
        for start in range(0, len(data), MiB):
            self.send(chunk=data[start : start + MiB])

    def ask(self, call, **fields):
        """The reply to the only call in flight."""
        self.send(call, **fields)
        return self.replies(1)[0]

    def replies(self, count=math.inf):
        """So many, or as many as come before the stream ends."""
        found = []
        with contextlib.suppress(grpc.RpcError):
            while len(found) < count and (frame := next(self._responses, None)) is not None:
                found += frame.replies
        return found

    def offer(self):
        return self.ask(pb.Call(open=pb.OpenRequest(shared_memory=True))).open.shared_memory

    def shared_memory(self):
        if self.ends is None:
            self.ends = shared_memory.attach(self.offer())
        return self.ends.memory

    def ending(self):
        """The status that the server ends the stream with, once all before it has been read."""
        self.replies()
        return self.rpc.code(), self.rpc.details()

    def hang_up(self):
        """Send no more, on the pipe either: a garbled frame may have moved the server to it."""
        self._frames.put(None)
        if self.ends:
            self.ends.outgoing.close()

    def _move_to_pipes(self):
        self.shared_memory()
        self.send(use_pipes=True)
        self._frames, self._responses = queue.SimpleQueue(), self._read_pipe()
        # Opened to write alone, so that a writer is let go when the server closes its end.
        pipe = Path(f"/proc/self/fd/{self.ends.outgoing.fileno()}").open("wb")  # noqa: SIM115
        self.ends.outgoing.close()
        threading.Thread(target=self._write_pipe, args=(pipe,), daemon=True).start()

    def _write_pipe(self, pipe):
        with contextlib.suppress(BrokenPipeError), pipe:
            for data in iter(self._frames.get, None):
                pipe.write(data)
                pipe.flush()

    def _read_pipe(self):
        os.set_blocking(self.ends.incoming.fileno(), True)
        pipe = io.BufferedReader(self.ends.incoming)
        while len(head := pipe.read(FRAME_LENGTH.size)) == FRAME_LENGTH.size:
            (length,) = FRAME_LENGTH.unpack(head)
            if len(data := pipe.read(length)) == length:
                yield pb.StreamResponse.FromString(data)


@contextlib.contextmanager
def stream(server, carrier="grpc", **options):
    """A stream with a connection to itself."""
    with channel(server) as connection, RawStream(connection, carrier, **options) as opened:
        yield opened
