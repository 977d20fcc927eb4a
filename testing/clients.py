"""A client for each transport, so that one test can run on all of them."""

import functools
from concurrent.futures import ThreadPoolExecutor

import grpc

import bnserve
from bnserve.transport.call import Answer
from bnserve_protos import v1 as pb
from bnserve_protos.v1.batch_norm_service_pb2_grpc import BatchNormServiceStub
from bnserve_protos.v1.session_service_pb2_grpc import SessionServiceStub
from bnserve_protos.wire import errors


def stubs(channel):
    """Return every generated method of both services, by name."""
    return vars(BatchNormServiceStub(channel)) | vars(SessionServiceStub(channel))


def tensors_in(message):
    """Yield every Tensor in a message, at any depth."""
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from [child] if isinstance(child, pb.Tensor) else tensors_in(child)


class UnaryClient(bnserve.Client):
    """Sends its calls as unary RPCs through the generated stubs, as other languages do."""

    def __init__(self, address, **options):
        super().__init__(address, **options)
        self._channel = self.connection.endpoint.channel()
        self._stubs = stubs(self._channel)
        self._in_order, self._ranks = ThreadPoolExecutor(1), ThreadPoolExecutor(32)
        self.connection.submit = self._submit

    def close(self):
        self._channel.close()
        super().close()

    def _submit(self, call, deadline=0):
        for tensor in tensors_in(call.message):
            if tensor.HasField("attachment"):
                array, spec = call.inputs[tensor.attachment]
                tensor.data = spec.raw(array).tobytes()
        (self._ranks if call.extra_seconds else self._in_order).submit(self._call, call)

    def _call(self, call):
        field, reply = call.message.WhichOneof("request"), pb.Reply()
        try:
            if field != "open":
                method = self._stubs[field.title().replace("_", "")]
                metadata = self.connection.endpoint.metadata()
                getattr(reply, field).CopyFrom(
                    method(getattr(call.message, field), metadata=metadata)
                )
            call.outcome = Answer(reply, ())
        except grpc.RpcError as failure:
            code, trailers = failure.code().value[0], failure.trailing_metadata()
            call.outcome = errors.from_status(code, failure.details(), trailers)
        call.notify()


TRANSPORTS = {
    "unary": UnaryClient,
    "stream": functools.partial(bnserve.connect, direct=False),
    "direct": functools.partial(bnserve.connect, shared_memory=False),
    "shared_memory": bnserve.connect,
}
"""The function that connects a client on each transport."""
