"""The rendered manifests, against a real API server. No pod runs: the cluster has no node."""

import contextlib
import json
import re
import secrets

import pytest
import yaml

import bnserve
from testing.servers import free_port, wait_until
from tests.deploy.programs import DEPLOY, fetch, output, succeeds

# Stands in for the Prometheus Operator's definition, so a ServiceMonitor's spec is not validated.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="module")
def kubectl(program, daemon, tmp_path_factory):
    """The command line of a kubectl that knows only this API server."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").touch()
    output(program("openssl"), "genrsa", "-out", folder / "key", "2048")
    etcd = [
        program("etcd"),
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api_server = [
        program("kube-apiserver"),
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=.",
        "--token-auth-file=tokens",
        "--service-account-issuer=test",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
    ]
    command = [
        program("kubectl"),
        f"--kubeconfig={folder}/kubeconfig",
        f"--cache-dir={folder}/cache",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--token={token}",
    ]
    with daemon(*etcd, cwd=folder), daemon(*api_server, cwd=folder):
        wait_until(lambda: succeeds(*command, "get", "--raw=/readyz"), 120)
        output(*command, "create", "--filename=-", input=SERVICE_MONITORS)
        wait_until(lambda: succeeds(*command, "get", "servicemonitors"))
        yield command


def applied(kubectl, overlay):
    """Each kind of object as the server stored it, in a namespace that admits only safe pods."""
    kubectl = [*kubectl, f"--namespace={overlay}", "--warnings-as-errors"]
    if succeeds(*kubectl, "create", "namespace", overlay):
        modes = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        output(*kubectl, "label", "namespace", overlay, *modes)
    manifests = f"--kustomize={DEPLOY}/kubernetes/{overlay}"
    listing = output(*kubectl, "apply", manifests, "--validate=strict", "--output=json")
    return {item["kind"]: item for item in json.loads(listing)["items"]}


@pytest.mark.parametrize("overlay", ["base", "monitored", "gpu"])
def test_the_api_server_takes_the_manifests_and_their_parts_meet(kubectl, overlay):
    objects = applied(kubectl, overlay)
    pod, service = objects["Deployment"]["spec"]["template"], objects["Service"]["spec"]
    [container] = pod["spec"]["containers"]
    ports = {port["name"] for port in container["ports"]}
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    scaled = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]

    # Istio reads a port's protocol from appProtocol, or else from its name up to the first dash.
    [secured] = [port for port in service["ports"] if port["port"] == 50051]
    assert secured["appProtocol"] == secured["name"].partition("-")[0] == "tls"
    assert service["clusterIP"] == "None"
    assert service["selector"] == pod["metadata"]["labels"]
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == service["selector"]
    assert objects[scaled["kind"]]["metadata"]["name"] == scaled["name"]
    assert {port["targetPort"] for port in service["ports"]} == ports
    assert {probe["httpGet"]["port"] for probe in probes} <= ports
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (overlay == "gpu")
    assert container["image"].endswith("-cuda") == (overlay == "gpu")


def test_the_service_monitor_finds_the_metrics_port_under_the_rules_job_name(kubectl):
    objects = applied(kubectl, "monitored")
    monitor, service = objects["ServiceMonitor"]["spec"], objects["Service"]
    ports = {port["name"]: port["port"] for port in service["spec"]["ports"]}
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert [ports[endpoint["port"]] for endpoint in monitor["endpoints"]] == [9464]
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "bnserve"


def test_the_api_server_would_notice_a_mistake(kubectl):
    rendered = output(*kubectl, "kustomize", DEPLOY / "kubernetes/base")
    check = [*kubectl, "create", "--dry-run=server", "--validate=strict", "--filename=-"]
    assert succeeds(*check, input=rendered.encode())
    assert not succeeds(*check, input=rendered.replace("livenessProbe", "liveProbe").encode())


def test_a_server_set_up_as_the_pod_is_passes_its_probes_and_wants_a_token(
    program, start_server, tmp_path
):
    rendered = output(program("kubectl"), "kustomize", DEPLOY / "kubernetes/base")
    [deployment] = [item for item in yaml.safe_load_all(rendered) if item["kind"] == "Deployment"]
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    tls, tokens = (tmp_path / mount["mountPath"][1:] for mount in container["volumeMounts"])
    for folder in (tls, tokens):
        folder.mkdir(parents=True)
    for key in ("read-write", "read-only"):
        (tokens / key).write_text(f"{key}-token")
    output(
        *(program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "tls.key", "-out", "tls.crt"),
        cwd=tls,
    )
    values = {item["name"]: item["value"] for item in container["env"] if "value" in item}
    server = start_server(
        env={name: re.sub("^/", f"{tmp_path}/", value) for name, value in values.items()},
        direct="127.0.0.1:0",
    )

    for kind in ("startup", "readiness", "liveness"):
        path = container[f"{kind}Probe"]["httpGet"]["path"]
        assert fetch(f"http://{server.metrics_address}{path}")
    for token, outcome in (
        (None, pytest.raises(bnserve.Unauthenticated)),
        ("read-only-token", pytest.raises(bnserve.PermissionDenied)),
        ("read-write-token", contextlib.nullcontext()),
    ):
        with server.connect(tls=bnserve.TLS(tls / "tls.crt"), token=token) as client, outcome:
            client.session("net", channels=1)
