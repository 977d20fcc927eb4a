"""What is particular to PostgreSQL: its URL, its settings, its locks and its connection."""

import contextlib
import queue
import select
import shutil
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import bnserve
from bnserve_server.rpc import listener
from bnserve_server.store import open_database
from bnserve_server.store.transaction import Transaction
from testing.postgres import pgbouncer, query
from testing.servers import free_port, wait_until
from tests.store.conftest import eventually

X = [[9.0], [11.0]]


@contextlib.contextmanager
def commit_cutter(port):
    """A relay to `port`. Once its event is set, it hangs up in place of confirming an update."""
    armed = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            near, inserted = self.request, False
            with socket.create_connection(("127.0.0.1", port)) as far:
                while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                    inserted |= source is near and b"the model" in data and armed.is_set()
                    if source is far and inserted and b"COMMIT\0" in data:
                        armed.clear()
                        return
                    (near if source is far else far).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,)).start()
        try:
            yield relay.server_address[1], armed
        finally:
            relay.shutdown()


def test_a_commit_whose_answer_is_lost_counts_once(served, cluster):
    with commit_cutter(cluster.port) as (port, armed):
        url = cluster.create().replace(f":{cluster.port}/", f":{port}/")
        with served(url) as client:
            bn = client.session("the model", channels=1)
            armed.set()
            assert bn.observe(X).version == 1
            assert not armed.is_set()
            assert bn.state().batches == 1


def test_servers_that_start_together_create_the_tables_once(cluster):
    url = cluster.create()
    with ThreadPoolExecutor(8) as threads:
        for database in list(threads.map(open_database, [url] * 8)):
            database.close()
    assert query(url, "SELECT COUNT(*) FROM bnserve_store") == [(1,)]


def test_a_writer_waits_only_for_its_own_models(cluster):
    url = cluster.create()
    first, second = open_database(url), open_database(url)
    with contextlib.closing(first), contextlib.closing(second), ThreadPoolExecutor(1) as thread:
        first.begin(["a", "b"])
        second.begin(["c"])
        second.rollback()
        waiting = thread.submit(second.begin, ["b", "c"])
        wait_until(lambda: query(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        first.commit()
        waiting.result(10)


def test_inference_goes_on_while_a_write_waits_for_another_replica(served, cluster):
    url = cluster.create()
    with served(url) as client, ThreadPoolExecutor(1) as thread:
        bn = client.session("net", channels=1)
        bn.observe(X)
        with contextlib.closing(open_database(url)) as other:
            other.begin(["net"])
            write = thread.submit(bn.observe, X)
            time.sleep(1.1)  # Until the cached session must be read again.
            with bnserve.connect(client.connection.endpoint.address, timeout=3) as reader:
                assert reader.session("net").forward(X).version == 1
        assert write.result().version == 2


def test_a_slow_read_does_not_bring_a_deleted_session_back(served, cluster, monkeypatch):
    url, has_read, may_finish = cluster.create(), threading.Event(), threading.Event()
    with served(url) as client:
        client.session("net", channels=1)
    read = Transaction.session

    def first_read_is_slow(*arguments):
        session = read(*arguments)
        if not has_read.is_set():
            has_read.set()
            may_finish.wait(10)
        return session

    monkeypatch.setattr(Transaction, "session", first_read_is_slow)
    with served(url) as client, ThreadPoolExecutor(1) as thread:
        with bnserve.connect(client.connection.endpoint.address) as reader:
            slow = thread.submit(reader.session, "net")
            assert has_read.wait(10)
            client.model("net").delete()
            may_finish.set()
            slow.result()
        with pytest.raises(bnserve.NotFound):
            client.session("net")


def test_a_replica_retires_old_connections_without_cutting_streams(served, cluster, monkeypatch):
    monkeypatch.setattr(listener, "_CONNECTION_AGE_MS", 200)
    states = queue.SimpleQueue()
    with served(cluster.create()) as client:
        bn = client.session("net", channels=1)
        link = client.connection._link
        with grpc.insecure_channel(client.connection.endpoint.address) as channel:
            channel.subscribe(states.put, try_to_connect=True)
            for awaited in (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.IDLE):
                while states.get(timeout=10) != awaited:
                    pass
            channel.unsubscribe(states.put)
        time.sleep(0.3)
        assert bn.observe(X).updated
        assert client.connection._link is link


def test_one_transaction_may_write_any_number_of_models(cluster):
    with contextlib.closing(open_database(cluster.create())) as database:
        database.begin([f"model {index}" for index in range(50_000)])
        assert database.execute("SELECT sessions FROM bnserve_store") == [(0,)]


@pytest.mark.parametrize(("chosen", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_synchronous_whatever_the_database_says(cluster, chosen, used):
    url = cluster.create()
    query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = {chosen}")
    with contextlib.closing(open_database(url)) as database:
        assert database.execute("SHOW synchronous_commit") == [(used,)]


def test_a_url_with_several_hosts_finds_the_one_that_is_up(cluster):
    url = cluster.create().replace("@", f"@127.0.0.1:{free_port()},")
    with contextlib.closing(open_database(url)) as database:
        assert database.execute("SELECT sessions FROM bnserve_store") == [(0,)]


def test_a_database_that_cannot_hold_every_name_is_refused(cluster):
    with pytest.raises(bnserve.FailedPrecondition, match="LATIN1"):
        open_database(cluster.create("ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0"))


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz", "a@hunter2", "a/hunter2"])
def test_no_refusal_shows_the_password(cluster, password):
    with pytest.raises(bnserve.Error) as refusal:
        open_database(cluster.url("absent").replace("@", f":{password}@"))
    assert "hunter2" not in str(refusal.value)


def test_a_database_that_refuses_writes_still_serves_inference(served, cluster):
    url = cluster.create()
    name, elsewhere = url.rpartition("/")[2], cluster.url("postgres")
    with served(url) as client:
        client.session("net", channels=1).observe(X)

    query(elsewhere, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with served(url) as client:
        bn = client.session("net")
        with pytest.raises(bnserve.Unavailable, match="read-only"):
            bn.observe(X)
        assert bn.forward(X).version == 1

        query(elsewhere, f"ALTER DATABASE {name} RESET default_transaction_read_only")
        with contextlib.suppress(bnserve.Unavailable):  # On the connection that inference opened.
            bn.observe(X, request_id="second")
        assert bn.observe(X, request_id="second").version == 2


def test_an_outage_fails_calls_as_unavailable_and_the_server_recovers(served, cluster):
    with served(cluster.create(), stall_seconds=0.5) as client:
        bn = client.session("net", channels=1)
        cluster.stop("fast")
        try:
            with pytest.raises(bnserve.Unavailable, match="store cannot be reached"):
                bn.observe(X)
            assert client.forward(X).mean == [10]
        finally:
            cluster.start()
        assert eventually(lambda: bn.observe(X, request_id="first")).version == 1


def test_pgbouncer_in_transaction_mode_works_and_keeps_none_of_our_settings(served, cluster):
    program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    direct = cluster.create()
    query(direct, f"ALTER DATABASE {direct.rpartition('/')[2]} SET synchronous_commit = off")
    with pgbouncer(program or pytest.skip("needs the program pgbouncer"), cluster) as port:
        url = direct.replace(f":{cluster.port}/", f":{port}/")
        with served(url) as first, served(url) as second, ThreadPoolExecutor(2) as threads:

            def work(client):
                bn = client.session("net", channels=1)
                return [(bn.observe(X).version, client.models())[0] for _ in range(40)]

            one, other = threads.map(work, [first, second])
        assert sorted(one + other) == list(range(1, 81))

        with contextlib.closing(open_database(url)) as database:
            database.begin(["net"])
            assert database.execute("SHOW synchronous_commit") == [("on",)]
            database.commit()
        assert {query(url, "SHOW enable_seqscan")[0] for _ in range(8)} == {("on",)}
