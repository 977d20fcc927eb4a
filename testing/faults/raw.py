"""A Stream driven frame by frame, for what the client would never send."""

import contextlib
import math
import queue
import socket
import threading

import grpc
import numpy as np

import bnserve
from bnserve_protos import v1 as pb
from bnserve_protos.wire import frames, shared_memory
from bnserve_protos.wire.channel import STREAM_METHOD
from bnserve_protos.wire.sockets import HEADER

MiB = 1 << 20
CHANNELS = ("grpc", "unix", "tcp")


def channel(server):
    """Open a gRPC connection of its own, whose small fixed window soon fills if nobody reads."""
    options = {
        "grpc.use_local_subchannel_pool": 1,
        "grpc.http2.bdp_probe": 0,
        "grpc.max_receive_message_length": -1,
    }
    connection = grpc.insecure_channel(server.address, list(options.items()))
    connection.port = server.address.rpartition(":")[2]
    return connection


def dial(offer):
    """Connect a socket to the place of a direct offer, and send nothing."""
    sock = socket.socket(socket.AF_UNIX if offer.unix else socket.AF_INET)
    sock.connect(f"\0{offer.unix}" if offer.unix else ("127.0.0.1", offer.port))
    if offer.port:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def framed(data):
    """Turn a gRPC message into a direct channel's frame. One that cannot be parsed has no chunk."""
    try:
        frame, chunk = frames.unpack(pb.StreamRequest, data)
    except bnserve.InvalidArgument:
        return HEADER.pack(len(data), 0) + data
    frame.ClearField("chunk")
    return HEADER.pack(frame.ByteSize(), len(chunk)) + frame.SerializeToString() + chunk


def dtype_code(dtype):
    return pb.DType.Value(f"D_TYPE_{np.dtype(dtype).name.upper()}")


def inline(array):
    array = np.asarray(array)
    return pb.Tensor(dtype=dtype_code(array.dtype), shape=array.shape, data=array.tobytes())


def attached(shape, dtype=np.float32):
    return pb.Tensor(dtype=dtype_code(dtype), shape=shape, attachment=0)


def chunked_forward(shape, **fields):
    """Return a Forward whose float32 x is to follow in chunks."""
    request = pb.ForwardRequest(x=attached(shape), **fields)
    return pb.Call(id=1, forward=request, attachments=[pb.Attachment(size=4 * np.prod(shape))])


def reserved(server):
    """Return the bytes of the memory budget that calls in flight have reserved."""
    return server.metric("bnserve_memory_used_bytes", use="calls")


class RawStream:
    """Sends frames without blocking, on gRPC or on the direct channel "unix" or "tcp"."""

    def __init__(self, channel, kind="grpc", path=STREAM_METHOD, **options):
        self._frames = self._lifeline = queue.SimpleQueue()
        method = channel.stream_stream(path, None, pb.StreamResponse.FromString)
        self.rpc = self._responses = method(iter(self._frames.get, None), **options)
        self._port, self._offers = getattr(channel, "port", ""), None
        self._socket = self._memory = None
        if kind != "grpc":
            self._move_to(kind)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.rpc.cancel()
        self._frames.put(None)
        self._lifeline.put(None)
        if self._socket:
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        if self._memory:
            self._memory.close()

    def send(self, *calls, **fields):
        self.send_bytes(pb.StreamRequest(calls=calls, **fields).SerializeToString())

    def send_bytes(self, frame):
        self._frames.put(frame if self._frames is self._lifeline else framed(frame))

    def send_unframed(self, data):
        """Put any bytes on the direct channel."""
        self._frames.put(data)

    def send_chunks(self, data):
        for start in range(0, len(data), MiB):
            self.send(chunk=data[start : start + MiB])

    def ask(self, call, **fields):
        """Send `call`, which must be the only one in flight, and return its reply."""
        self.send(call, **fields)
        return self.replies(1)[0]

    def replies(self, count=math.inf):
        """Return `count` replies, or as many as come before the stream ends."""
        found = []
        with contextlib.suppress(grpc.RpcError):
            while len(found) < count and (frame := next(self._responses, None)) is not None:
                found += frame.replies
        return found

    def offers(self):
        """Return the stream's direct offers, by "unix" and "tcp"."""
        if self._offers is None:
            request = pb.OpenRequest(shared_memory=True, direct={"ports": [self._port]})
            offers = self.ask(pb.Call(open=request)).open.direct
            self._offers = {"unix" if offer.unix else "tcp": offer for offer in offers}
        return self._offers

    def shared_memory(self):
        if self._memory is None:
            self._memory = shared_memory.Attached(*self._redeem("unix")).memory
        return self._memory

    def ending(self):
        """Read the stream to its end, and return the status code and details."""
        self.replies()
        return self.rpc.code(), self.rpc.details()

    def hang_up(self):
        """Send no more, on the socket either: a mutated frame may have moved the server to it."""
        self._frames.put(None)
        if self._socket and self._frames is self._lifeline:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def _redeem(self, kind):
        offer = self.offers()[kind]
        earlier, self._socket = self._socket, dial(offer)
        self._socket.sendall(offer.ticket)
        proof, descriptors, *_ = socket.recv_fds(self._socket, 64, 1)
        assert proof == offer.proof
        if earlier:
            earlier.close()
        return descriptors

    def _move_to(self, kind):
        self.shared_memory()
        if kind == "tcp":
            self._redeem(kind)
        self.send(use_direct=True)
        self._frames, self._responses = queue.SimpleQueue(), self._read_socket()
        threading.Thread(target=self._write_socket, args=(self._socket.dup(),), daemon=True).start()

    def _write_socket(self, sock):
        with contextlib.suppress(OSError), sock:
            for data in iter(self._frames.get, None):
                sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    def _read_socket(self):
        with contextlib.suppress(ConnectionError):
            while len(head := self._receive(HEADER.size)) == HEADER.size:
                length, chunk_length = HEADER.unpack(head)
                if len(data := self._receive(length + chunk_length)) == length + chunk_length:
                    frame = pb.StreamResponse.FromString(data[:length])
                    frame.chunk = data[length:]
                    yield frame

    def _receive(self, nbytes):
        return self._socket.recv(nbytes, socket.MSG_WAITALL) if nbytes else b""


@contextlib.contextmanager
def stream(server, kind="grpc", **options):
    """Open a RawStream on a connection of its own."""
    with channel(server) as connection, RawStream(connection, kind, **options) as opened:
        yield opened
