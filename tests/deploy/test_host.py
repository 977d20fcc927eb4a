"""What a host asks of a server: its systemd unit, its signals, and its kinds of address."""

import os
import queue
import re
import signal
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import bnserve
from bnserve_server.config import Config
from testing.certificates import Authority
from testing.servers import wait_until
from tests.deploy.programs import DEPLOY, ROOT, output, succeeds

UNIT = (DEPLOY / "systemd/bnserve.service").read_text()
SETTINGS = dict(re.findall(r"^(\w+)=(.*)", UNIT, re.M))
PROBE = """
import sys, urllib.request
from bnserve_server.config import Config
from bnserve_server.observability import metrics, monitoring

with monitoring.serving(sys.argv[1], metrics.Metrics(Config()), lambda: True):
    for host in sys.argv[2:]:
        print(urllib.request.urlopen(f"http://{host}:9464/readyz").status)
"""


def test_systemd_takes_the_unit_and_gives_the_drain_time(program, tmp_path):
    unit = tmp_path / "bnserve.service"
    unit.write_text(UNIT.replace("/opt/bnserve/bin/bnserve", sys.executable))
    verify = 'exec "$0" verify --recursive-errors=no "$1" 2>&1'
    assert output("sh", "-c", verify, program("systemd-analyze"), unit) == ""
    assert int(SETTINGS["TimeoutStopSec"]) > Config().drain_seconds
    variables = dict(pair.split("=") for pair in SETTINGS["Environment"].split())
    assert variables["BNSERVE_STORE"].startswith(f"/var/lib/{SETTINGS['StateDirectory']}/")
    assert variables["NUMBA_CACHE_DIR"] == f"/var/cache/{SETTINGS['CacheDirectory']}"


def test_sighup_reloads_and_no_open_watch_delays_the_exit(start_server, tmp_path):
    authority, tokens = Authority(tmp_path, "authority"), tmp_path / "tokens"
    cert, key = authority.issue("server")
    tokens.write_text("old")
    server = start_server(token_file=tokens, tls_cert=cert, tls_key=key, drain_seconds=600)
    assert {"tls": "on", "tokens": "on"}.items() <= server.events()[0].items()

    tokens.write_text("new")
    authority.issue("server")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.events("reloaded the TLS certificate, key or client authority"))
    assert server.events("reloaded the tokens")
    with (
        server.connect(token="old", tls=bnserve.TLS(authority.ca)) as client,
        pytest.raises(bnserve.Unauthenticated),
    ):
        client.models()

    credentials = grpc.ssl_channel_credentials(authority.ca.read_bytes())
    token, questions = [("authorization", "Bearer new")], queue.SimpleQueue()
    with grpc.secure_channel(server.address, credentials) as channel:
        request, states = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse
        watch = health_pb2_grpc.HealthStub(channel).Watch(request, metadata=token)
        assert next(watch).status == states.SERVING
        describe = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        answers = describe(iter(questions.get, None), metadata=token)
        questions.put(reflection_pb2.ServerReflectionRequest(list_services=""))
        assert next(answers).list_services_response.service

        assert server.stop() == 0
        assert [answer.status for answer in watch] == [states.NOT_SERVING]
        questions.put(None)
    assert [event for event in server.events() if event["level"] != "info"] == []


def test_the_images_probe_port_answers_over_ipv6_and_ipv4(program):
    # In a network of its own, every address is loopback.
    isolated = program("unshare"), "--map-root-user", "--net"
    if not succeeds(*isolated, "true"):
        pytest.skip("needs a network namespace")
    [address] = re.findall(r"BNSERVE_METRICS=(\S+)", (ROOT / "Dockerfile").read_text())
    start = "sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "-"
    probe = sys.executable, "-c", PROBE, address, "[::1]", "127.0.0.1"
    assert output(*isolated, *start, *probe, env=os.environ | {"no_proxy": "*"}) == "200\n200\n"
