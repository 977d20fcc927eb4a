"""Real nginx and HAProxy, with the settings that the manual gives, before two replicas."""

import contextlib
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bnserve
import bnserve_server
from testing.faults import bad_clients
from testing.faults.raw import MiB
from testing.postgres import Cluster, find_programs
from testing.servers import free_port, wait_until
from tests.wire.links import X, channel_of

MANUAL = Path(__file__).parents[2] / "docs/network.md"
NGINX = """
daemon off; pid pid; error_log stderr; worker_processes 1;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    %s
}
"""


def settings(name, front, backs):
    """The manual's settings for a proxy, with its addresses replaced by ours."""
    [text] = re.findall(rf"```{name}\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    for number, address in enumerate(backs, start=1):
        text = text.replace(f"10.0.0.{number}:50051", address)
    return text.replace("0.0.0.0:50051", front)


def is_listening(address):
    with contextlib.suppress(OSError), socket.create_connection(address.split(":")):
        return True
    return False


@contextlib.contextmanager
def proxy(executable, folder, text, front):
    """Yields a function that reloads it."""
    file = folder / "proxy.conf"
    if executable.endswith("nginx"):
        file.write_text(NGINX % text)
        command, reload = ["-p", folder, "-e", "stderr", "-c", file], signal.SIGHUP
    else:
        file.write_text(text)
        command, reload = ["-W", "-db", "-f", file], signal.SIGUSR2
    with subprocess.Popen([executable, *command]) as process:
        try:
            wait_until(lambda: is_listening(front))
            yield lambda: process.send_signal(reload)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def database():
    with Cluster(find_programs() or pytest.skip("needs PostgreSQL's initdb")) as cluster:
        yield cluster.create()


@pytest.mark.parametrize("name", ["nginx", "haproxy"])
def test_reloads_and_a_rolling_restart_lose_and_double_nothing(
    program, database, tmp_path, model, name
):
    front, *backs = (f"127.0.0.1:{free_port()}" for _ in range(3))
    replicas = {address: contextlib.ExitStack() for address in backs}
    x, steps, stop = bad_clients.ramp(2 * MiB), [], threading.Event()

    def start(address):
        serving = bnserve_server.serve(database, listen=address, device="cpu")
        replicas[address].enter_context(serving)

    def train(bn):
        while not stop.is_set():
            result = bn.forward(x, training=True)
            np.testing.assert_array_equal(result.y, x - 10)
            assert bn.backward(result, result.y).dscale.tolist() == [len(x)] * 2
            steps.append(result.version)

    def let_it_train():
        before = len(steps)
        wait_until(lambda: len(steps) > before + 3 or training.done())

    with contextlib.ExitStack() as stack:
        for address in backs:
            stack.enter_context(replicas[address])
            start(address)
        text = settings(name, front, backs)
        reload = stack.enter_context(proxy(program(name), tmp_path, text, front))
        client = stack.enter_context(bnserve.connect(front, timeout=20))
        assert channel_of(client) == "grpc"
        bn = client.session(model, channels=2, epsilon=0)
        training = stack.enter_context(ThreadPoolExecutor(1)).submit(train, bn)
        stack.callback(stop.set)
        for address in backs:
            let_it_train()
            reload()
            let_it_train()
            replicas[address].close()
            let_it_train()
            start(address)
        stop.set()
        training.result()
        assert steps == list(range(1, bn.state().batches + 1))


def test_nginx_with_its_default_body_limit_gets_the_blame(program, server, tmp_path):
    front = f"127.0.0.1:{free_port()}"
    text = f"server {{ listen {front} http2; location / {{ grpc_pass {server.address}; }} }}"
    with (
        proxy(program("nginx"), tmp_path, text, front),
        bnserve.connect(front, timeout=20) as client,
    ):
        with pytest.raises(bnserve.ResourceExhausted, match="client_max_body_size"):
            client.forward(bad_clients.ramp(2 * MiB))
        assert client.moments(X).mean == [10]
        # The limit is on the whole stream, so smaller calls meet it too, and go on a new one.
        for _ in range(8):
            assert client.moments(bad_clients.ramp(MiB // 2)).mean.tolist() == [10, 10]
