"""A real Prometheus, with the shipped configuration, scraping a server under load."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import numpy as np
import pytest
import yaml

import bnserve
from testing.servers import ServerProcess, free_port, wait_until
from tests.deploy.programs import DEPLOY, ROOT, fetch, output

PROMETHEUS = DEPLOY / "prometheus"
[GROUP] = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/bnserve.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLES = [item["query"] for item in DASHBOARD["templating"]["list"] if item["type"] == "query"]


def work(client, stop):
    """A little of everything, with inference on inputs that fit and on shifted ones."""
    rng = np.random.default_rng(0)
    steady, shifted, trained = (
        client.session(name, channels=4) for name in ("steady", "shifted", "trained")
    )
    for bn in (steady, shifted):
        bn.set(mean=[0] * 4, variance=[1] * 4)
    for round in range(10_000):
        x = rng.normal(size=(32, 4))
        steady.forward(x)
        shifted.forward(x + 1.5)
        trained.backward(trained.forward(x, training=True), x)
        trained.observe(x[:0])
        with contextlib.suppress(bnserve.DeadlineExceeded):
            trained.observe(x, sync=bnserve.Sync("alone", round, rank=0, size=2, timeout=0.01))
        with contextlib.suppress(bnserve.ResourceExhausted):
            client.session("too wide", channels=2**30)
        with contextlib.suppress(bnserve.InvalidArgument):
            steady.forward(x[:, :3])
        if stop.wait(0.01):
            return


@pytest.fixture(scope="module")
def prometheus(program, daemon, tmp_path_factory):
    """Asks its API. Only the target, the intervals and the rules' folder differ from deploy/."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    command = program("prometheus"), f"--web.listen-address={address}", "--config.file=config.yml"

    def ask(path, **parameters):
        page = fetch(f"http://{address}/api/v1/{path}?{urlencode(parameters)}")
        return page and json.loads(page)["data"]

    with ServerProcess(folder / "server") as server:
        config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        config["rule_files"] = [str(PROMETHEUS / file) for file in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [server.metrics_address]}]
        (folder / "config.yml").write_text(yaml.safe_dump(config))
        with (
            daemon(*command, "--storage.tsdb.path=data", cwd=folder),
            server.connect() as client,
            ThreadPoolExecutor(1) as thread,
        ):
            stop = threading.Event()
            load = thread.submit(work, client, stop)
            try:
                scraped = "count_over_time(bnserve_drift_score[1m]) > 4"
                wait_until(lambda: load.done() or (ask("query", query=scraped) or {}).get("result"))
                yield ask
            finally:
                stop.set()
            load.result()


def filled(query):
    return (
        query.replace("$instance", ".*").replace("$model", ".*").replace("$__rate_interval", "1m")
    )


def test_every_selector_and_grouping_names_series_that_exist(prometheus):
    for query in [*RULES.values(), *PANELS, *VARIABLES]:
        selectors, labels = re.findall(r"\w+\{.*?\}", filled(query)), {"__name__"}
        assert selectors, query
        for selector in selectors:
            found = prometheus("query", query=selector)["result"]
            assert found, selector
            labels = labels.union(*(series["metric"] for series in found))
        groupings = " ".join(re.findall(r"(?:by|ignoring) \((.*?)\)", query))
        assert set(re.findall(r"\w+", groupings)) <= labels, query


def test_every_panel_has_something_to_draw(prometheus):
    assert [
        query for query in PANELS if not prometheus("query", query=filled(query))["result"]
    ] == []


def test_shifted_input_alone_raises_the_drift_alert(prometheus):
    def drifting():
        alerts = prometheus("alerts")["alerts"]
        return [alert for alert in alerts if alert["labels"]["alertname"] == "BnserveDrift"]

    [alert] = wait_until(drifting)
    assert alert["labels"]["model"] == "shifted"
    assert alert["annotations"]["summary"].endswith("in layer default.")


def test_every_panel_is_described_and_those_by_model_follow_the_selector():
    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    assert [panel["title"] for panel in panels if not panel.get("description")] == []
    assert [q for q in PANELS if re.search(r"by \([^)]*model", q) and "$model" not in q] == []


def test_the_configuration_is_valid_and_the_rules_pass_their_unit_tests(program):
    assert "SUCCESS" in output(
        program("promtool"), "check", "config", PROMETHEUS / "prometheus.yml"
    )
    assert "SUCCESS" in output(program("promtool"), "test", "rules", PROMETHEUS / "alerts_test.yml")


def test_every_alert_has_a_unit_test_and_advice():
    for file in (PROMETHEUS / "alerts_test.yml", ROOT / "docs/operations.md"):
        assert set(re.findall(r"Bnserve[A-Z]\w+", file.read_text())) == set(RULES), file
