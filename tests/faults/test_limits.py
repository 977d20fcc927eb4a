"""Every limit, and the page that lists them."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import bnserve
import bnserve_server
from bnserve_server.cli.serve import parse_size
from bnserve_server.config import Config
from testing.clients import TRANSPORTS
from testing.faults import bad_clients, raw
from testing.faults.raw import MiB
from testing.servers import ServerProcess, wait_until

X = np.array([[9.0], [11.0]])
LIMITS = {
    "max_tensor_bytes": 16 * MiB,
    "max_message_bytes": 4 * MiB,
    "max_rank": 5,
    "max_channels": 5000,
    "max_name_bytes": 48,
    "max_sessions": 6,
    "max_snapshots": 2,
    "max_stored_bytes": 300_000,
    "max_sync_groups": 2,
    "max_sync_size": 4,
    "max_streams": 12,
    "max_model_labels": 1,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("limits"), **LIMITS) as server:
        yield server


@pytest.fixture
def client(server):
    """Leaves the store empty."""
    with server.connect() as client:
        yield client
        for entry in client.models():
            client.model(entry.model).delete(snapshot=entry.snapshot)


def over(option):
    flag = "--" + option.replace("_", "-")
    return pytest.raises(bnserve.ResourceExhausted, match=rf"{LIMITS[option]} \({flag}\)")


def test_the_docs_list_every_limit_with_its_default():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    listed = dict(re.findall(r"^\| `--([a-z-]+)` \| ([^|]+) \|", page, re.MULTILINE))
    pattern = re.compile("max_.*|.*_budget|.*_seconds")
    limits = [field for field in dataclasses.fields(Config) if pattern.fullmatch(field.name)]

    assert list(listed) == [field.name.replace("_", "-") for field in limits]
    for field, text in zip(limits, listed.values(), strict=True):
        if field.default is not None:
            assert parse_size(text.replace(",", "")) == field.default, field.name
    with_the_store = "max_receipt_bytes", "max_history", "max_history_bytes", "max_staleness"
    tested = {*LIMITS, *with_the_store}
    assert {field.name for field in limits if field.name.startswith("max_")} == tested


@pytest.mark.parametrize("option", [*LIMITS, "memory_budget", "stall_seconds", "retention_seconds"])
def test_a_limit_of_zero_is_refused(tmp_path, option):
    with pytest.raises(bnserve.InvalidArgument, match=f"^{option}: expected at least"):
        bnserve_server.serve(tmp_path / "store", **{option: 0}).__enter__()


def test_names_cannot_be_allowed_to_outgrow_an_index(tmp_path):
    with pytest.raises(bnserve.InvalidArgument, match=r"^max_name_bytes: expected at most 800"):
        bnserve_server.serve(tmp_path / "store", max_name_bytes=801).__enter__()


@pytest.mark.parametrize("transport", ["stream", "direct", "shared_memory"])
def test_a_tensor_may_reach_its_limit_and_not_pass_it(server, transport):
    with TRANSPORTS[transport](server.address) as client:
        with over("max_tensor_bytes"):
            client.moments(bad_clients.ramp(16 * MiB + 8))
        assert client.moments(bad_clients.ramp(16 * MiB)).mean.tolist() == [10, 10]


def test_a_large_message_is_pointed_to_the_stream(server):
    with TRANSPORTS["unary"](server.address) as client:
        with over("max_message_bytes") as refusal:
            client.moments(bad_clients.ramp(4 * MiB))
        assert "Stream" in str(refusal.value)
        with over("max_message_bytes"):
            client.forward(np.ones((2 * MiB, 1), np.uint8))  # Its y is four times as large.
        with pytest.raises(bnserve.ResourceExhausted):
            client.moments(bad_clients.ramp(9 * MiB))
        assert client.moments(bad_clients.ramp(4 * MiB - 64)).mean.tolist() == [10, 10]


@pytest.mark.parametrize("kind", raw.CHANNELS)
def test_a_large_frame_ends_its_stream(server, kind):
    with raw.stream(server, kind) as stream:
        stream.send(chunk=bytes(4 * MiB + 1))
        code, text = stream.ending()
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "--max-message-bytes" in text


def test_rank_is_limited(client):
    assert client.moments(np.ones((1,) * 5)).count == 1
    with pytest.raises(bnserve.InvalidArgument, match="x: expected rank ≤ 5, got rank 6"):
        client.moments(np.ones((1,) * 6))


def test_channels_are_limited_with_a_session_and_without(client):
    assert client.session("m", channels=5000).state().mean.shape == (5000,)
    with over("max_channels"):
        client.session("n", channels=(3, 1667), axes=(1, 2))
    with over("max_channels"):
        client.forward(np.ones((0, 5001)))


@pytest.mark.parametrize(
    ("argument", "use"),
    [
        ("model", lambda bn, name: bn.client.session(name, channels=1)),
        ("layer", lambda bn, name: bn.client.session("m", name, channels=1)),
        ("snapshot", lambda bn, name: bn.client.model("m").snapshot(name)),
        ("request_id", lambda bn, name: bn.observe(X, request_id=name)),
        ("sync.group", lambda bn, name: bn.observe(X, sync=bnserve.Sync(name, 0, 0, 1))),
    ],
)
def test_names_are_limited_in_bytes(client, argument, use):
    bn = client.session("m", channels=1)
    use(bn, "é" * 24)
    with pytest.raises(bnserve.InvalidArgument, match=f"^{argument}: expected 1 to 48 bytes"):
        use(bn, "é" * 24 + "e")


def test_sessions_are_limited_and_deleting_makes_room(client):
    sessions = [client.session("m", str(layer), channels=1) for layer in range(6)]
    with over("max_sessions"):
        client.session("n", channels=1)
    sessions[0].delete()
    with over("max_sessions"):
        client.model("m").copy("n")
    assert client.session("n", channels=1).observe(X).updated
    assert len(client.sessions()) == 6


def test_snapshots_are_limited_and_deleting_makes_room(client):
    model = client.model(client.session("m", channels=1).model)
    for name in "abab":
        model.snapshot(name, overwrite=True)
    with over("max_snapshots"):
        model.snapshot("c")
    model.delete(snapshot="a")
    model.snapshot("c")
    assert model.snapshots() == ["b", "c"]


def test_stored_bytes_are_limited_and_deleting_makes_room(client):
    large = client.session("m", channels=5000)
    with over("max_stored_bytes"):
        client.model("m").snapshot("s")
    with over("max_stored_bytes"):
        client.session("n", channels=5000)
    large.delete()
    assert client.session("n", channels=5000).state().version == 0


def test_ranks_in_a_group_are_limited(client):
    with over("max_sync_size"):
        client.session("m", channels=1).observe(X, sync=bnserve.Sync("g", 0, 0, 5))


def test_waiting_rounds_are_limited_and_can_still_finish(server, client):
    bn = client.session("m", channels=1)

    def arrive(round, rank):
        return bn.observe(X, sync=bnserve.Sync("g", round, rank, 2)).updated

    with ThreadPoolExecutor() as threads:
        commits = server.metric("bnserve_phase_seconds_count", phase="commit")
        waiting = [threads.submit(arrive, round, 0) for round in range(2)]
        wait_until(
            lambda: server.metric("bnserve_phase_seconds_count", phase="commit") == commits + 2
        )
        with over("max_sync_groups"):
            arrive(2, 0)
        assert [arrive(0, 1), arrive(1, 1), *(rank.result() for rank in waiting)] == [True] * 4
    assert bn.state().batches == 2


def test_open_streams_are_limited_and_closing_makes_room(server):
    wait_until(lambda: server.metric("bnserve_open_streams") == 0)
    with bad_clients.idle_streams(server, 12):
        for transport in TRANSPORTS.values():
            with transport(server.address) as client, over("max_streams"):
                client.moments(X)
    wait_until(lambda: server.metric("bnserve_open_streams") == 0)
    with server.connect() as client:
        assert client.moments(X).count == 2


def test_models_beyond_the_limit_share_one_label(server, client):
    for name in "abc":
        client.session(name, channels=1).observe(X)
    assert len(re.findall(r"^bnserve_updates_total\{", server.scrape(), re.MULTILINE)) == 2


def test_a_session_cannot_store_endless_axes(client):
    with pytest.raises(bnserve.InvalidArgument, match=r"^axes"):
        client.session("m", channels=1, axes=range(1000))


def test_the_counts_of_ranks_cannot_overflow_when_they_are_added_up(client):
    shard = bnserve.Moments(2**62 - 1, np.ones(1), np.ones(1))
    with pytest.raises(bnserve.InvalidArgument, match=r"^count"):
        client.session("m", channels=1).observe(shard, sync=bnserve.Sync("g", 0, 0, 3))
