"""The metrics port, the series on it, and the drift score."""

import dataclasses
import re
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import bnserve
from bnserve_kernels import conventions, running
from bnserve_kernels.results import Moments
from bnserve_protos.wire.values import Record
from bnserve_server.config import Config
from bnserve_server.observability.drift import Drift
from bnserve_server.observability.labels import LabelSet
from bnserve_server.observability.metrics import Metrics
from bnserve_server.observability.series import Histogram
from testing.clients import TRANSPORTS, UnaryClient
from testing.servers import ServerProcess, wait_until

X = np.float32([[9, 0], [11, 4]])
ALERT = 0.5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One whose labels other tests have not used up."""
    with ServerProcess(tmp_path_factory.mktemp("server")) as process:
        yield process


@pytest.fixture(scope="module")
def client(server):
    with server.connect() as connected:
        yield connected


@pytest.fixture
def page(server, client, model):
    """A scrape on which every metric has a series."""
    bn = client.session(model, channels=2)
    bn.forward(X, training=True)
    bn.forward(X)
    with pytest.raises(bnserve.InvalidArgument):
        bn.forward(X[:, :1])
    wait_until(lambda: server.metric("bnserve_model_errors_total"))
    wait_until(lambda: server.metric("bnserve_sessions"))
    return server.scrape()


def test_promtool_finds_nothing_wrong(program, page):
    check = [program("promtool"), "check", "metrics"]
    result = subprocess.run(check, input=page, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_docs_list_exactly_the_exported_names_types_and_labels(page):
    docs = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \|([^|]*)\|", docs, re.MULTILINE)
    exported = {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            set(family.samples[0].labels) - {"le"},
        )
        for family in text_string_to_metric_families(page)
    }
    assert {name: (kind, set(re.findall(r"\w+", text))) for name, kind, text in rows} == exported


def test_the_port_answers_probes_and_nothing_else(server):
    for path in ("healthz", "readyz"):
        with urllib.request.urlopen(f"http://{server.metrics_address}/{path}") as answer:
            assert answer.status == 200
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(f"http://{server.metrics_address}/sessions")


def test_calls_are_counted_by_method_type_and_code_as_go_spells_it(server, client):
    def count(kind, code):
        labels = {"grpc_type": kind, "grpc_method": "CreateSession", "grpc_code": code}
        return server.metric("grpc_server_handled_total", **labels)

    with UnaryClient(server.address) as unary:
        for caller in (client, unary, unary):
            with pytest.raises(bnserve.NotFound):
                caller.session("absent")
    wait_until(lambda: (count("bidi_stream", "NotFound"), count("unary", "NotFound")) == (1, 2))


def test_repeated_inferences_count_for_their_model_like_the_first(server, client, model):
    bn, labels = client.session(model, channels=2), {"model": model, "grpc_method": "Forward"}
    bn.observe(X)
    for _ in range(10):
        bn.forward(X)
    wait_until(lambda: server.metric("bnserve_model_call_seconds_count", **labels) == 10)


def test_updates_are_counted_with_the_reason_for_each_skip(server, client, model):
    bn, began = client.session(model, channels=2), time.time()
    replays = server.metric("bnserve_replays_total")
    for _ in range(2):
        bn.observe(X, request_id="once")
    with pytest.warns(Warning):
        bn.observe(X * np.nan)
    bn.freeze()
    bn.observe(X)
    bn.observe(X)

    def skipped(reason):
        return server.metric("bnserve_skipped_updates_total", model=model, reason=reason)

    assert server.metric("bnserve_updates_total", model=model) == 1
    assert server.metric("bnserve_replays_total") == replays + 1
    assert [skipped(reason) for reason in ("not_finite", "frozen", "empty")] == [1, 2, 0]
    assert began < server.metric("bnserve_last_update_timestamp_seconds", model=model) < time.time()


@pytest.mark.parametrize("transport", ["stream", "direct", "shared_memory"])
def test_bytes_are_counted_by_transport(server, transport):
    def moved():
        return server.metric("bnserve_transferred_bytes_total", transport=transport)

    x, before = np.ones((1024, 1024), np.float32), moved()
    with TRANSPORTS[transport](server.address) as client:
        client.moments(X)
        client.forward(x)
        wait_until(lambda: moved() - before == pytest.approx(2 * x.nbytes, rel=0.01))


def test_labels_are_capped_and_may_hold_any_name(start_server):
    server, odd = start_server(max_model_labels=2, layer_labels=True), 'a"\\\n{é}'
    with server.connect() as client:
        for model, layer in [(odd, "bn1"), (odd, "bn2"), ("late", "bn1"), ("later", "bn1")]:
            client.session(model, layer, channels=2).observe(X)
    assert server.metric("bnserve_updates_total", model=odd, layer="bn2") == 1
    assert server.metric("bnserve_updates_total", model="__other__", layer="__other__") == 2
    assert not re.search('layer="bn1",model="late|model="later"', server.scrape())


def test_a_label_that_has_long_been_idle_makes_room_only_when_there_is_none(monkeypatch):
    now, counts = [0.0], {}
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    labels = LabelSet(2, counts)
    for now[0], name in [(0, "idle"), (0, "busy"), (500, "early"), (700, "busy")]:
        counts[*labels.use((name,)), "OK"] = 1
    assert [name for name, _ in counts] == ["idle", "busy", "__other__"]
    assert labels.use(("late",)) == ("late",)
    assert [name for name, _ in counts] == ["busy", "__other__"]


def test_a_histogram_counts_a_value_on_a_bound_as_within_it():
    histogram = Histogram("seconds", "")
    for seconds in (0.001, 0.0011, 1000):
        histogram.observe((), seconds)
    samples = {s.labels.get("le", s.name): s.value for s in histogram.collect().samples}
    assert [samples[le] for le in ("0.0005", "0.001", "0.0025", "50.0", "+Inf")] == [0, 1, 2, 2, 3]
    assert samples["seconds_sum"] == pytest.approx(1000.0021)


def test_a_few_shifted_batches_raise_a_served_models_drift(server, client, model):
    rng = np.random.default_rng(0)
    for name, shift in ((f"{model}-same", 0), (f"{model}-moved", 2)):
        bn = client.session(name, channels=4)
        bn.set(mean=[5] * 4, variance=[9] * 4)
        for _ in range(16):
            bn.forward(rng.normal(5 + 3 * shift, 3, (64, 4)))
    assert server.metric("bnserve_drift_score", model=f"{model}-moved") > ALERT
    assert f'bnserve_drift_score{{model="{model}-same"}} 0.0' in server.scrape()


class Watch:
    """A drift monitor that is given every batch, of sessions with mean 5 and variance 9."""

    def __init__(self, **options):
        self.metrics = Metrics(Config(**options), drift=lambda: self.drift.scores())
        self.drift = Drift(self.metrics)

    def session(self, channels, model="net", layer="bn", mean=5.0, variance=9.0):
        settings = conventions.create({"channels": (channels,)})
        state = running.initial((channels,))
        state.mean[:], state.variance[:] = mean, variance
        return Record(model, layer, f"{model}/{layer}", settings, state)

    def see(self, batches, **options):
        """The highest score after each of `batches`, which are (samples, channels)."""
        session, scores = self.session(batches.shape[-1], **options), []
        for x in batches:
            self.drift.record(session, Moments(len(x), x.mean(0), x.var(0)), 0.0)
            scores.append(max(self.scores().values()))
        return scores

    def scores(self):
        return {s.labels["model"]: s.value for s in self.metrics.drift.collect().samples}


def normal(*shape, mean=5, deviation=3):
    return np.random.default_rng(0).normal(mean, deviation, shape)


@pytest.mark.parametrize("samples", [1, 64])
@pytest.mark.parametrize(
    ("mean", "deviation", "distance"), [(8, 3, 1), (-1, 3, 2), (5, 9, 2), (5, 0, 1), (14, 15, 5)]
)
def test_drift_is_the_distance_in_running_deviations(samples, mean, deviation, distance):
    batches = normal(600, samples, 32, mean=mean, deviation=deviation)
    assert Watch().see(batches)[-1] == pytest.approx(distance, rel=0.08)


@pytest.mark.parametrize(
    "batches",
    [
        normal(1000, 1, 1),
        normal(1000, 1, 64),
        normal(1000, 64, 3),
        normal(1000, 1, 3).repeat(49, axis=1),
        2 + np.random.default_rng(0).exponential(3, (1000, 1, 16)),
    ],
    ids=["one value", "one sample", "batches", "flat images", "skewed"],
)
def test_unshifted_batches_never_reach_the_alert(batches):
    assert max(Watch().see(batches)) < ALERT


def test_dead_channels_and_masked_ones_have_not_drifted():
    watch = Watch()
    assert watch.see(np.zeros((100, 8, 2)), mean=0, variance=6e-45)[-1] == 0
    half_masked = Moments(np.array([8, 0]), np.array([5.0, 0]), np.array([9.0, 0]))
    for batch in [half_masked, Moments(0, np.zeros(2), np.zeros(2))] * 100:
        watch.drift.record(watch.session(2, "masked"), batch, 0.0)
    assert watch.scores()["masked"] == 0


@pytest.mark.parametrize("wild", [1e30, np.nan])
def test_one_wild_batch_is_no_alert_and_a_run_of_them_is(wild):
    watch = Watch()
    watch.see(normal(300, 8, 2))
    scores = watch.see(np.full((20, 8, 2), wild))
    assert scores[0] < ALERT < scores[-1]


def test_the_score_falls_again_once_the_statistics_fit():
    watch, moved = Watch(), normal(600, 8, 2, mean=11)
    assert watch.see(moved)[-1] > ALERT > watch.see(moved, mean=11)[-1]


def test_a_models_score_is_its_worst_layers_and_labels_are_capped():
    watch = Watch(max_model_labels=1)
    for model, layer, mean in [("a", "1", 11), ("a", "2", 5), ("b", "1", 14), ("c", "1", 5)]:
        watch.see(normal(200, 8, 4, mean=mean), model=model, layer=layer)
    assert watch.scores() == pytest.approx({"a": 2, "__other__": 3}, rel=0.05)


def test_a_score_goes_away_after_ten_quiet_minutes_and_starts_afresh(monkeypatch):
    watch, later = Watch(), time.monotonic() + 660
    watch.see(normal(50, 8, 2, mean=20))
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert watch.scores() == {}
    assert watch.see(normal(1, 8, 2)) == [0]


def test_only_so_many_sessions_are_remembered():
    watch, fitting = Watch(), Moments(8, np.array([5.0]), np.array([9.0]))
    watch.see(normal(50, 8, 1, mean=20), model="first")
    for layer in range(8200):
        watch.drift.record(watch.session(1, "many", str(layer)), fitting, 0.0)
    assert watch.scores() == {"many": 0}


def test_statistics_that_replace_others_start_with_no_drift():
    watch = Watch()
    assert watch.see(normal(300, 8, 2, mean=11))[-1] > ALERT
    repaired = dataclasses.replace(watch.session(2, mean=11), epoch=1)
    watch.drift.record(repaired, Moments(8, np.full(2, 11.0), np.full(2, 9.0)), 0.0)
    assert watch.scores() == {"net": 0}


@pytest.mark.parametrize("depth", [5, 20])
def test_a_middle_layer_that_drifts_at_ten_requests_a_second_is_named(monkeypatch, depth):
    watch, rng, now, cost = Watch(), np.random.default_rng(0), [0.0], 200e-6
    layers = [watch.session(8, layer=f"bn{index}") for index in range(depth)]
    middle, sampled = layers[depth // 2], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def measure(layer, shift):
        x = rng.normal(5 + 3 * shift, 3, (32, 8))
        watch.drift.record(layer, Moments(32, x.mean(0), x.var(0)), cost)

    for _ in range(300):
        measure(middle, 0)
    for request in range(1800):
        for index, layer in enumerate(layers):
            now[0] = request / 10 + index / 1000
            if watch.drift.is_due(layer):
                measure(layer, 1.5 * (layer is middle))
                sampled.append(layer.layer)
    [(name, score)] = watch.drift.worst_layers().items()
    assert name == ("net", middle.layer) and score > ALERT
    counts = [sampled.count(layer.layer) for layer in layers]
    assert max(counts) < 2 * min(counts)
    assert len(sampled) < 16 * depth + 1800 * depth / 200 * 1.5 + 180 / 1000 / cost


def test_one_wild_batch_is_no_alert_where_batches_are_rare(monkeypatch):
    watch, now = Watch(), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for batch in [*normal(100, 1, 8, 2), np.full((1, 8, 2), np.nan)]:
        now[0] += 60
        [score] = watch.see(batch)
    assert score < ALERT


def test_a_busy_server_measures_one_call_in_two_hundred(monkeypatch):
    watch = Watch()
    monkeypatch.setattr(time, "monotonic", lambda: 1.0)
    session = watch.session(2)
    for _ in range(16):
        watch.drift.record(session, Moments(8, np.full(2, 5.0), np.full(2, 9.0)), 1e-4)
    assert sum(watch.drift.is_due(session) for _ in range(200_000)) == pytest.approx(1000, abs=200)
