"""The stream as a stock generated client speaks it, with none of our own code on that side."""

import queue

import grpc
import numpy as np
import pytest

from bnserve_protos import v1 as pb
from bnserve_protos.v1.batch_norm_service_pb2_grpc import BatchNormServiceStub
from testing.servers import wait_until

X = np.random.default_rng(0).normal(3, 2, (50, 4, 3000)).astype(np.float32)


@pytest.fixture
def stream(server):
    """(send, responses)."""
    requests = queue.SimpleQueue()
    with grpc.insecure_channel(server.address) as channel:
        yield (
            lambda **fields: requests.put(pb.StreamRequest(**fields)),
            BatchNormServiceStub(channel).Stream(iter(requests.get, None), timeout=60),
        )
        requests.put(None)


def chunked_call(**fields):
    x = pb.Tensor(dtype=pb.D_TYPE_FLOAT32, shape=X.shape, attachment=0)
    return pb.Call(id=7, attachments=[{"size": X.nbytes}], forward=pb.ForwardRequest(x=x, **fields))


def inline(array):
    return pb.Tensor(
        dtype=pb.D_TYPE_FLOAT64, shape=np.shape(array), data=np.array(array, float).tobytes()
    )


def collect(responses, received=b""):
    for frame in responses:
        received += frame.chunk
        if frame.replies:
            return np.frombuffer(received, np.float32).reshape(X.shape), frame.replies[0]
    raise AssertionError("the stream ended without a reply")


@pytest.mark.parametrize("chunk_bytes", [7777, 1 << 20, X.nbytes])
@pytest.mark.parametrize("given", [False, True])
def test_the_size_of_the_chunks_changes_no_bit(stream, client, chunk_bytes, given):
    send, responses = stream
    statistics = {"mean": [1, 2, 3, 4], "variance": [4, 3, 2, 1]} if given else {}
    send(calls=[chunked_call(**{name: inline(value) for name, value in statistics.items()})])
    data = X.tobytes()
    for start in range(0, len(data), chunk_bytes):
        send(chunk=data[start : start + chunk_bytes])

    y, reply = collect(responses)

    assert (reply.id, reply.forward.y.attachment, reply.forward.y.shape) == (7, 0, list(X.shape))
    np.testing.assert_array_equal(y, client.forward(X, **statistics).y)


def test_inference_is_answered_while_its_input_is_still_arriving(stream):
    send, responses = stream
    half = X.nbytes // 2
    call = chunked_call(mean=inline([1] * 4), variance=inline([4] * 4), epsilon=0)
    send(calls=[call], chunk=X.tobytes()[:half])

    first = next(responses)
    send(chunk=X.tobytes()[half:])

    assert (first.chunk_id, first.attachment_size) == (7, X.nbytes)
    np.testing.assert_array_equal(collect(responses, first.chunk)[0], (X - 1) / 2)


def test_each_call_in_a_frame_has_its_own_status(stream):
    send, responses = stream
    good, bad = pb.MomentsRequest(x=inline([[1], [3]])), pb.MomentsRequest(x=inline([1, 3]))
    send(
        calls=[
            pb.Call(id=1, moments=good),
            pb.Call(id=2, moments=bad),
            pb.Call(id=3),
            pb.Call(id=4, moments=good),
        ]
    )

    replies = []
    while len(replies) < 4:
        replies += next(responses).replies

    assert [(reply.id, reply.failure.code) for reply in replies] == [(1, 0), (2, 3), (3, 3), (4, 0)]
    assert np.frombuffer(replies[3].moments.moments.mean.data) == [2]


def test_a_client_on_this_host_moves_to_shared_memory_by_itself(start_server):
    server = start_server()

    def received(transport):
        return server.metric(
            "bnserve_transferred_bytes_total", transport=transport, direction="received"
        )

    with server.connect() as client:
        client.forward(X)
    assert (received("shared_memory"), received("stream") < 1000) == (X.nbytes, True)
    wait_until(lambda: server.metric("bnserve_memory_used_bytes") == 0)


def test_shared_memory_reaches_a_server_in_another_process_namespace(start_server, program):
    server = start_server(
        device="cpu",
        prefix=[program("unshare"), "--user", "--map-root-user", "--pid", "--kill-child"],
    )
    with server.connect() as client:
        out = client.empty(X.shape)
        assert client.forward(X, out=out).y.std() == pytest.approx(1, abs=1e-4)
    assert server.metric("bnserve_transferred_bytes_total", transport="shared_memory") > X.nbytes
