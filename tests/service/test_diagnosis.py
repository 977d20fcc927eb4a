"""An operator's questions, answered from the metrics, the log, the traces and the command line."""

import asyncio
import contextlib
import http.client
import json
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families

import bnserve
from bnserve_protos import v1 as pb
from bnserve_protos.inference import open_inference_pb2 as oip
from bnserve_server.config import Config
from bnserve_server.observability import calls, tracing
from bnserve_server.observability.metrics import Metrics
from bnserve_server.observability.records import CallRecord
from bnserve_server.observability.series import Histogram
from testing.clients import TRANSPORTS, stubs
from testing.collector import Collector, attributes
from testing.faults.raw import inline
from testing.servers import ServerProcess, cli, wait_until

X = np.float32([[9, 0], [11, 4]])
SLOW, LATE = 0.2, 0.4
AS_A = [("authorization", "Bearer secret-a")]
FAILED = 2
"""OTLP's status of a span whose call failed."""
span = TracerProvider().get_tracer("program").start_as_current_span


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    """One that exports the spans of callers' traces, and has a token for each of two teams."""
    folder = tmp_path_factory.mktemp("diagnosis")
    (tokens := folder / "tokens").write_text("secret-a name=team-a\nsecret-b name=team-b\n")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
    }
    options = {"token_file": tokens, "slow_call_seconds": SLOW, "http": "127.0.0.1:0"}
    with ServerProcess(folder, env=env, **options) as process:
        yield process
        assert [event for event in process.events() if event["level"] == "error"] == []


@pytest.fixture(scope="module")
def client(server):
    with server.connect(token="secret-a") as connected:
        yield connected


def ready(client, model, layer="default", channels=2):
    bn = client.session(model, layer, channels=channels)
    bn.set(mean=[0] * channels, variance=[1] * channels)
    return bn


def by_label(server, name, label, **labels):
    """Return the sum of a metric's samples for each value of `label`."""
    totals = {}
    for family in text_string_to_metric_families(server.scrape()):
        for sample in family.samples:
            if sample.name == name and labels.items() <= sample.labels.items():
                key = sample.labels[label]
                totals[key] = totals.get(key, 0) + sample.value
    return totals


def seconds(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9


@pytest.fixture(scope="module")
def slow_call(server, client):
    """A training call that a late rank holds up, beside quick ones. Gives the caller's span."""
    held, quick = ready(client, "held"), ready(client, "quick")

    def come_late():
        time.sleep(LATE)
        held.forward(X, training=True, sync=bnserve.Sync("job", 0, rank=1, size=2))

    with ThreadPoolExecutor(1) as thread, span("step") as step:
        late = thread.submit(come_late)
        sync = bnserve.Sync("job", 0, rank=0, size=2)
        held.forward(X, training=True, sync=sync, request_id="step-7")
    late.result()
    for _ in range(5):
        quick.forward(X)
    return step.get_span_context()


def test_the_metrics_say_which_model_is_slow(server, slow_call):
    def forward(suffix, **labels):
        name = f"bnserve_model_call_seconds_{suffix}"
        found = by_label(server, name, "model", grpc_method="Forward", **labels)
        return found.get("held"), found.get("quick")

    wait_until(lambda: forward("count") == (2, 5))
    held, quick = forward("sum")
    assert held > SLOW and held / 2 > quick / 5


def test_the_log_says_why_a_call_took_long(server, slow_call):
    [line] = [line for line in server.events("slow call") if line["request_id"] == "step-7"]
    assert (line["caller"], line["model"], line["method"]) == ("team-a", "held", "Forward")
    assert line["trace_id"] == f"{slow_call.trace_id:032x}"
    phases = {name: value for name, value in line.items() if name.endswith("_seconds")}
    assert max(phases, key=phases.get) == "sync_seconds"
    assert phases.keys() >= {"kernel_seconds", "commit_seconds", "send_seconds"}
    assert SLOW < phases["sync_seconds"] < line["seconds"]


def test_the_trace_says_why_a_call_took_long(collector, slow_call):
    [call] = wait_until(lambda: collector.children(slow_call.span_id))
    assert call.name == "bnserve.v1.BatchNormService/Forward"
    assert call.trace_id == slow_call.trace_id.to_bytes(16)
    names = [attributes(call)[f"bnserve.{name}"] for name in ("caller", "model", "request_id")]
    assert names == ["team-a", "held", "step-7"]
    phases = collector.children(call.span_id)
    assert max(phases, key=seconds).name == "sync"
    for phase in phases:
        assert call.start_time_unix_nano <= phase.start_time_unix_nano
        assert phase.end_time_unix_nano <= call.end_time_unix_nano
    assert abs(call.end_time_unix_nano / 1e9 - time.time()) < 120
    assert collector.services == {"bnserve"}


def test_the_metrics_and_the_log_say_which_client_is_failing(server, client, model):
    def errors():
        return by_label(server, "bnserve_caller_errors_total", "caller")

    before = errors()
    ready(client, model).forward(X)
    for transport in ("unary", "stream"):
        with TRANSPORTS[transport](server.address, token="secret-b") as other:
            bn = other.session(model)
            with pytest.raises(bnserve.InvalidArgument):
                bn.forward(X[:, :1], training=True, request_id=model)
    with server.connect(token="stale") as stranger, pytest.raises(bnserve.Unauthenticated):
        stranger.session(model)

    wait_until(lambda: errors() == before | {"team-b": 2, "127.0.0.1": 1})
    assert by_label(server, "bnserve_model_errors_total", "grpc_code", model=model) == {
        "InvalidArgument": 2
    }
    lines = [line for line in server.events("call failed") if line["request_id"] == model]
    assert [(line["caller"], line["model"], line["code"]) for line in lines] == [
        ("team-b", model, "INVALID_ARGUMENT")
    ] * 2
    assert all(line["peer"].startswith("127.0.0.1:") for line in lines)


def test_the_command_line_says_which_layer_and_channel_have_drifted(server, client, model):
    rng, shifts = np.random.default_rng(0), {"a": 0, "b": np.eye(1, 512, 300) * 9 + 1, "c": 0}
    for layer, shift in shifts.items():
        bn = ready(client, model, layer, channels=512)
        for _ in range(16):
            bn.forward(rng.normal(size=(16, 512)) + shift)

    def drift(*arguments):
        token = server.folder / "token"
        token.write_text("secret-a")
        return cli("drift", *arguments, "--address", server.address, "--client-token-file", token)

    worst, *others = json.loads(drift(model, "--json").stdout)
    assert (worst["layer"], worst["channels"][0]["channel"]) == ("b", 300)
    assert worst["channels"][0]["mean"] == pytest.approx(10, abs=0.3)
    assert [layer["score"] for layer in others] == [0, 0]
    _, row, rest = drift(model, "--layers", "1").stdout.splitlines()
    assert row.startswith("b ") and "300 (mean +" in row and "2 more layers" in rest
    scores = by_label(server, "bnserve_worst_layer_drift_score", "layer", model=model)
    assert scores == {"b": worst["score"]}
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as failure:
        stubs(channel)["GetDrift"](pb.GetDriftRequest(model="absent"), metadata=AS_A)
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND


def test_deleted_and_absent_models_leave_their_labels_to_later_ones(server, client):
    for index in range(101):
        bn = client.session(f"brief-{index}", channels=2)
        bn.observe(X)
        bn.forward(X)
        bn.delete() if index % 2 else client.model(bn.model).delete()
        with pytest.raises(bnserve.NotFound):
            client.session(f"brief-absent-{index}")
    client.session("lasting", "spare", channels=2)
    client.session("lasting", channels=2).observe(X)
    client.session("lasting", "spare").delete()
    assert server.metric("bnserve_updates_total", model="lasting") == 1
    assert "brief-" not in server.scrape() and "__other__" not in server.scrape()


@pytest.mark.parametrize("transport", ["stream", "direct", "shared_memory"])
def test_each_streamed_call_continues_its_own_trace(server, collector, model, transport):
    parents = []
    with TRANSPORTS[transport](server.address, token="secret-a") as client:
        bn = ready(client, model)
        for x in (X, X, X, X, X[:, :1]):  # The repeats take the fast path, and the last fails.
            with span("request") as parent, contextlib.suppress(bnserve.InvalidArgument):
                parents.append(parent.get_span_context().span_id)
                bn.forward(x)
    wait_until(lambda: all(map(collector.children, parents)))
    *served, failed = [call for parent in parents for call in collector.children(parent)]
    assert len(served) == 4 and failed.status.code == FAILED
    for call in served:
        assert {phase.name for phase in collector.children(call.span_id)} == {"kernel", "send"}
        assert attributes(call)["bnserve.model"] == model and call.status.code != FAILED


def test_async_calls_that_share_a_frame_keep_their_traces_apart(server, client, collector, model):
    async def request(bn):
        with span("request") as parent:
            await bn.forward(X)
        return parent.get_span_context().span_id

    async def main():
        async with bnserve.aio.connect(server.address, token="secret-a") as client:
            bn = await client.session(model)
            for _ in range(3):
                await bn.forward(X)
            return await asyncio.gather(*(request(bn) for _ in range(20)))

    ready(client, model)
    parents = asyncio.run(main())
    wait_until(lambda: [len(collector.children(parent)) for parent in parents] == [1] * 20)
    counted = {"model": model, "grpc_method": "Forward"}
    assert server.metric("bnserve_model_call_seconds_count", **counted) == 23


def test_an_http_request_continues_its_trace(server, client, collector, model):
    ready(client, model)
    x = {"name": "x", "datatype": "FP32", "shape": X.shape, "data": X.tolist()}
    connection = http.client.HTTPConnection(server.http_address)
    with contextlib.closing(connection), span("request") as parent:
        propagate.inject(headers := dict(AS_A))
        body = json.dumps({"id": "r1", "inputs": [x]})
        connection.request("POST", f"/v2/models/{model}/infer", body, headers)
        assert connection.getresponse().status == 200
    [call] = wait_until(lambda: collector.children(parent.get_span_context().span_id))
    names = [attributes(call)[f"bnserve.{name}"] for name in ("caller", "model", "request_id")]
    assert names == ["team-a", model, "r1"]
    assert {phase.name for phase in collector.children(call.span_id)} >= {
        "receive",
        "kernel",
        "send",
    }
    counted = {"model": model, "grpc_method": "ModelInfer"}
    assert server.metric("bnserve_model_call_seconds_count", **counted) == 1


def test_a_generated_clients_trace_continues_through_its_headers(server, client, collector, model):
    ready(client, model, "bn")
    x = {"name": "x", "datatype": "FP32", "shape": X.shape}
    infer = oip.ModelInferRequest(
        model_name=f"{model}/bn", id="r1", inputs=[x], raw_input_contents=[X.tobytes()]
    )
    frame = pb.StreamRequest(calls=[{"id": 1, "moments": {"x": inline(X)}}])
    with grpc.insecure_channel(server.address) as channel, span("request") as parent:
        propagate.inject(headers := dict(AS_A))
        metadata = list(headers.items())
        method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        method(infer.SerializeToString(), metadata=metadata)
        list(stubs(channel)["Stream"](iter([frame]), metadata=metadata))
    id = parent.get_span_context().span_id
    wait_until(lambda: len(collector.children(id)) == 2)
    found = {call.name.rpartition("/")[2]: attributes(call) for call in collector.children(id)}
    assert found.keys() == {"ModelInfer", "Moments"}
    assert found["ModelInfer"]["bnserve.model"] == model
    assert found["ModelInfer"]["bnserve.request_id"] == "r1"


def test_a_failures_line_has_the_time_that_the_store_took(server, client, model):
    with pytest.raises(bnserve.NotFound):
        client.session(model)
    [line] = [line for line in server.events("call failed") if line["model"] == model]
    assert 0 < line["read_seconds"] < line["seconds"]


def reporter(**options):
    config = Config(**options)
    return calls.CallReporter(config, Metrics(config), lambda model: False)


def new_record():
    return CallRecord(Histogram("phases", ""), ("unary", "service", "Method"), "ipv6:%5B::1%5D:5")


def finish_a_call(reporter):
    record = new_record()
    record.set_traces([{}])
    reporter.finish(record, is_answered=True)


def test_spans_go_over_grpc_too_and_the_last_leave_at_shutdown(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.grpc_url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    finish_a_call(traced := reporter())
    traced.close()
    [call] = [call for call in collector.spans if call.name == "service/Method"]
    assert attributes(call)["bnserve.peer"] == "[::1]:5"


def test_a_collector_that_hangs_holds_up_neither_calls_nor_the_shutdown(collector, monkeypatch):
    asked, woken, answered = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(collector, "Export", lambda _: (asked.set(), woken.wait(5), answered.set()))
    monkeypatch.setattr(tracing, "_LAST_EXPORT_SECONDS", 0.01)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.http_url)
    finish_a_call(traced := reporter())
    traced.close()
    assert asked.wait(10) and not answered.is_set()
    woken.set()


def test_a_protocol_that_is_not_spoken_is_refused_by_name(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.http_url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(bnserve.InvalidArgument, match=r"OTEL_ variables.*not 'http/json'"):
        reporter()


def test_a_bug_is_logged_with_its_traceback_and_its_caller_learns_nothing_of_it(caplog):
    bug = KeyError("private")
    error = reporter().fail(new_record(), bug)
    [line] = caplog.records
    assert (line.levelname, line.exc_info[1], line.fields["code"]) == ("ERROR", bug, "INTERNAL")
    assert "private" not in str(error)


@pytest.mark.parametrize(
    ("name", "value", "warns"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", False),
        ("OTEL_TRACES_EXPORTER", "none", False),
        ("OTEL_TRACES_EXPORTER", "absent", True),
    ],
)
def test_tracing_is_off_when_told_so_or_when_it_cannot_work(
    collector, monkeypatch, caplog, name, value, warns
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.http_url)
    monkeypatch.setenv(name, value)
    assert reporter().tracer is None
    assert ("tracing is off" in caplog.messages) == warns


def test_with_tracing_off_neither_end_imports_opentelemetry(tmp_path):
    program = (
        "import sys, bnserve, bnserve_server\n"
        "with bnserve_server.serve(sys.argv[1]) as server:\n"
        "    bnserve.connect(server.address).models()\n"
        "print([name for name in sys.modules if 'opentelemetry' in name])"
    )
    command = sys.executable, "-c", program, tmp_path / "store.sqlite"
    assert subprocess.check_output(command, text=True) == "[]\n"


def test_a_flood_of_slow_calls_is_logged_in_part_and_the_rest_are_counted(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "bnserve_server")
    flooded, later = reporter(), time.perf_counter() + 100
    for now in [later] * 50 + [later + 1]:
        monkeypatch.setattr(calls, "perf_counter", lambda now=now: now)
        finish_a_call(flooded)
    assert [line.fields.get("omitted", 0) for line in caplog.records] == [0] * 20 + [30]
