"""A primary that hangs, crashes or loses its standby, and a standby that is promoted."""

import contextlib
import logging
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import bnserve
import bnserve_server
from testing.postgres import query
from testing.servers import wait_until
from tests.store.conftest import eventually

X = [[9.0], [11.0]]
STALL = 1.0
ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yml"
WAITING_FOR_STANDBY = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


class Replica(NamedTuple):
    client: bnserve.Client
    metrics_address: str

    def metric(self, name):
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics", timeout=10) as page:
            families = text_string_to_metric_families(page.read().decode())
            [value] = (s.value for family in families for s in family.samples if s.name == name)
        return value


@contextlib.contextmanager
def replica(url, **options):
    options = {"stall_seconds": STALL, "metrics": "127.0.0.1:0", "device": "cpu"} | options
    with bnserve_server.serve(url, **options) as server, bnserve.connect(server.address) as client:
        yield Replica(client, server.metrics_address)


@pytest.fixture
def url(cluster):
    return cluster.create()


@pytest.fixture
def standby(cluster, url):
    with cluster.standby() as standby:
        yield standby


@pytest.fixture
def both(cluster, standby, url):
    """A URL that lists the primary, and then its standby."""
    return url.replace(f":{cluster.port}/", f":{cluster.port},127.0.0.1:{standby.port}/")


@pytest.fixture
def synchronous(cluster, standby):
    cluster.configure("synchronous_standby_names", "*")
    yield
    cluster.configure("synchronous_standby_names", "")


@pytest.fixture
def events(caplog):
    """Gives the fields of the servers' log lines of one name."""
    caplog.set_level(logging.INFO, "bnserve_server")
    return lambda name: [record.fields for record in caplog.records if record.msg == name]


@pytest.fixture
def fires(program, tmp_path):
    """Says whether an alert's expression holds for the given samples of a series."""
    promtool = program("promtool")
    [group] = yaml.safe_load(ALERTS.read_text())["groups"]

    def fires(alert, name, *samples):
        [expression] = (rule["expr"] for rule in group["rules"] if rule["alert"] == alert)
        series = {"series": name + '{job="bnserve"}', "values": " ".join(map(str, samples))}
        check = {"expr": f"count({expression})", "eval_time": f"{len(samples) - 1}m"}
        check["exp_samples"] = [{"labels": "{}", "value": 1}]
        test = {"interval": "1m", "input_series": [series], "promql_expr_test": [check]}
        (file := tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
        return not subprocess.run([promtool, "test", "rules", file], capture_output=True).returncode

    return fires


def seconds_to_fail(call):
    began = time.monotonic()
    with pytest.raises(bnserve.Unavailable, match=r"store cannot be reached within 1 s"):
        call()
    return time.monotonic() - began


@pytest.mark.usefixtures("synchronous")
def test_replicas_report_a_frozen_primary_and_move_to_the_promoted_standby(
    cluster, standby, both, events, fires
):
    with replica(both) as first, replica(both) as second, ThreadPoolExecutor(8) as threads:
        sessions = [each.client.session("net", channels=1) for each in (first, second)]
        assert [bn.observe(X).version for bn in sessions] == [1, 2]
        assert not fires("BnserveStoreDown", "bnserve_store_up", first.metric("bnserve_store_up"))

        with cluster.frozen():
            # Writes that queue behind a hung one, and then writes that must first read.
            for pause in (0.1, 0):
                waits = []
                for bn in sessions * 4:
                    waits.append(threads.submit(seconds_to_fail, lambda bn=bn: bn.observe(X)))
                    time.sleep(pause)
                assert max(wait.result() for wait in waits) < 1.6 * STALL
            for each in (first, second):
                assert fires(
                    "BnserveStoreDown", "bnserve_store_up", each.metric("bnserve_store_up")
                )
            assert len(events("store down")) == 2

            standby.promote()
            wait_until(lambda: all(each.metric("bnserve_store_up") for each in (first, second)))
            assert [bn.observe(X).version for bn in sessions] == [3, 4]

        moved = {"primary": f"127.0.0.1:{standby.port}", "timeline": 2}
        assert events("store failed over") == [moved, moved]
        assert len(events("store up")) == 2
        assert first.metric("bnserve_store_lost_commits_total") == 0


@pytest.mark.usefixtures("synchronous")
def test_without_its_synchronous_standby_no_write_or_replay_is_acknowledged(cluster, standby, url):
    with replica(url) as server:
        bn = server.client.session("net", channels=1)
        bn.observe(X)
        standby.stop("immediate")
        assert seconds_to_fail(lambda: bn.observe(X, request_id="in doubt")) < 1.6 * STALL
        seconds_to_fail(lambda: server.client.session("another", channels=1))
        assert len(query(url, WAITING_FOR_STANDBY)) == 1
        assert server.metric("bnserve_store_up") == 0
        assert bn.forward(X).version == 1

        # After a crash the primary shows the commit, though the standby has never seen it.
        cluster.stop("immediate")
        cluster.start()
        wait_until(lambda: eventually(bn.state).version == 2)
        seconds_to_fail(lambda: bn.observe(X, request_id="in doubt"))

        standby.start()
        assert eventually(lambda: bn.observe(X, request_id="in doubt")).version == 2


def test_a_failover_to_a_lagging_standby_is_logged_counted_and_raises_the_alert(
    cluster, standby, url, both, events, fires
):
    name = "bnserve_store_lost_commits_total"
    with replica(both, stall_seconds=30) as server:
        bn = server.client.session("net", channels=1)
        bn.observe(X)
        [(written,)] = query(url, "SELECT pg_current_wal_flush_lsn()::text")
        caught_up = f"SELECT pg_last_wal_replay_lsn() >= '{written}'"
        wait_until(lambda: query(standby.url("postgres"), caught_up) == [(True,)])
        standby.configure("primary_conninfo", "")
        wait_until(lambda: not query(url, "SELECT 1 FROM pg_stat_replication"))
        assert [bn.observe(X).version for _ in range(9)][-1] == 10
        before = server.metric(name)

        cluster.stop("immediate")
        try:
            standby.promote()
            wait_until(lambda: server.metric(name))
        finally:
            cluster.start()
        assert bn.observe(X).version == 2
        assert [event["commits"] for event in events("store lost acknowledged commits")] == [9]
        assert (before, server.metric(name)) == (0, 9)
        assert fires("BnserveCommitsLost", name, before, server.metric(name))


def test_a_stale_session_is_served_only_while_the_database_is_away_and_within_the_limit(
    cluster, url
):
    with replica(url) as strict, replica(url, max_staleness=3) as lenient:
        writer = strict.client.session("net", channels=1)
        writer.observe(X)
        reader = lenient.client.session("net")
        writer.observe(X)
        time.sleep(1)
        assert reader.forward(X).version == 2
        read_at = time.monotonic()

        with cluster.frozen():
            seconds_to_fail(lambda: writer.forward(X))
            assert reader.forward(X).version == 2
            time.sleep(max(read_at + 3 - time.monotonic(), 0))
            seconds_to_fail(lambda: reader.forward(X))
        assert eventually(lambda: reader.forward(X)).version == 2
