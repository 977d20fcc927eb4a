"""Malformed messages to a real server."""

import time

import grpc
import numpy as np
import pytest

import bnserve
from bnserve_protos import v1 as pb
from bnserve_protos.wire.sockets import HEADER
from testing.faults import fuzzer, mutations, raw
from testing.faults.raw import MiB
from testing.servers import wait_until


def test_nonsense_to_every_rpc_is_refused_in_good_order(start_server):
    problems, codes = fuzzer.run(start_server(**fuzzer.FLAGS), 3000)
    assert problems == []
    assert min(codes[code] for code in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "ABORTED")) > 50


def test_the_requests_that_are_spoilt_start_out_valid(server, client):
    client.session(mutations.TARGET, "other", channels=3)
    client.session(mutations.TARGET, channels=3)
    with raw.stream(server) as stream:
        for index in range(len(mutations.examples(""))):
            call = pb.Call(**mutations.examples(f"id{index}")[index])
            assert stream.ask(call).failure.message == ""
    client.model(mutations.TARGET).delete()


@pytest.mark.parametrize("kind", raw.CHANNELS)
@pytest.mark.parametrize("place", ["attachments", "output"])
def test_places_outside_the_shared_memory_are_refused(server, client, model, kind, place):
    bn = client.session(model, channels=2)
    request = {"x": raw.attached((4, 2)), "session": {"model": model}, "training": True}
    inside = {"size": 32, "shared_offset": 0}
    with raw.stream(server, kind) as stream:
        size = len(stream.shared_memory())
        for offset in (size - 31, size, 2**63, 2**64 - 1):
            outside = {"size": 32, "shared_offset": offset}
            x, y = (outside, inside) if place == "attachments" else (inside, outside)
            failure = stream.ask(pb.Call(forward=request, attachments=[x], output=y)).failure
            assert failure.message.startswith(f"{place}: expected a place within")
        assert bn.state().version == 0
        call = pb.Call(forward=request, attachments=[inside], output=inside)
        assert stream.ask(call).forward.update.version == 1


def test_shared_memory_and_a_direct_channel_cannot_be_used_unless_they_were_offered(server):
    call = pb.Call(
        moments={"x": raw.attached((1, 1))}, attachments=[{"size": 4, "shared_offset": 0}]
    )
    with raw.stream(server) as stream:
        assert "0 bytes of shared memory" in stream.ask(call).failure.message
        stream.send(use_direct=True)
        assert stream.ending()[0] == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("lengths", [(2**32 - 1, 0), (0, 2**32 - 1)])
def test_a_direct_frame_that_claims_four_gibibytes_is_refused(server, lengths):
    with raw.stream(server, "tcp") as stream:
        stream.send_unframed(HEADER.pack(*lengths))
        assert stream.ending()[0] == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_streams_that_end_as_they_move_to_a_direct_channel_harm_no_other(server):
    before = server.descriptors()
    with raw.channel(server) as channel:
        for step in range(100):
            with raw.RawStream(channel, raw.CHANNELS[1 + step % 2]):
                time.sleep(step * 1e-5)
            with raw.RawStream(channel, "unix", timeout=20) as other:
                assert other.ask(pb.Call(list_models={})).HasField("list_models")
    wait_until(lambda: server.descriptors() <= before)


def test_a_count_of_very_high_rank_is_refused(client, model):
    with pytest.raises(bnserve.InvalidArgument, match=r"^count"):
        client.session(model, channels=2).set(count=np.array([0, 1, 2], ndmin=33))


def test_bytes_that_have_not_arrived_are_never_read(server):
    """A buffer comes from a pool, and still holds another client's tensor."""
    channels = MiB // 4
    variance = raw.inline(np.ones(channels, np.uint8))
    call = raw.chunked_forward(
        (2, channels), mean=raw.attached([channels], "i8"), variance=variance
    )
    with raw.stream(server) as stream:
        stream.send(call)
        stream.send_chunks(bytes(2 * MiB))
        assert stream.replies(1)[0].failure.message.startswith("mean: expected")
