"""Small inferences that sit together in a frame and differ only in their elements, answered as one.

The first of a run goes the usual way, which checks everything that the rest have in common with it.
Inference works element by element, so the others get the bits that they would have got alone.
"""

import itertools
from collections.abc import Sequence

from bnserve_kernels.errors import Error
from bnserve_protos import v1 as pb
from bnserve_server.operations import forward
from bnserve_server.rpc.reply import Reply
from bnserve_server.rpc.stream_call import StreamCall, StreamState

_PLAIN = ["x", "session", "known_version"]
_LONGEST_RUN = 256


async def answer_alike(
    stream: StreamState, first: Reply, calls: Sequence[pb.Call], start: int
) -> int:
    """Answer the calls from `start` on that are like the one just answered. Returns how many."""
    request, response = first.request.forward, first.message.forward
    is_plain = (
        request.HasField("known_version") and [f.name for f, _ in request.ListFields()] == _PLAIN
    )
    if not (is_plain and request.x.data and response.y.data) or response.HasField("statistics"):
        return 0
    ids, data = _run_of(request, calls[start : start + _LONGEST_RUN])
    if not ids:
        return 0
    call = StreamCall(stream, calls[start], is_last=False, writable=False)
    reply = Reply(stream, call, "forward", calls[start], stands_for=0)
    try:
        done = await forward.infer_alike(stream.core, call, request, data)
    except Error:
        done = False  # Each will meet the error itself.
    if not done:
        reply.gone(sent=False)
        return 0
    size, elements = len(data) // len(ids), bytes(data)
    reply.message.CopyFrom(first.message)
    y, replies = reply.message.forward.y, []
    for id, offset in zip(ids, itertools.count(0, size)):
        reply.message.id, y.data = id, elements[offset : offset + size]
        replies.append(reply.message.SerializeToString())
    reply.send_many(replies)
    return len(ids)


def _run_of(request: pb.ForwardRequest, calls: Sequence[pb.Call]) -> tuple[list[int], bytearray]:
    """The ids and elements of the leading calls whose bytes are otherwise those of `request`."""
    model = request.SerializeToString()
    end = pb.ForwardRequest(x=request.x).ByteSize()
    start = end - len(request.x.data)
    head, tail = model[:start], model[end:]
    ids, data = [], bytearray()
    for call in calls if model[start:end] == request.x.data else ():
        other = call.forward.SerializeToString()
        alike = len(other) == len(model) and other.startswith(head) and other.endswith(tail)
        if not alike or call.attachments or call.HasField("output"):
            break
        ids.append(call.id)
        data += other[start:end]
    return ids, data
