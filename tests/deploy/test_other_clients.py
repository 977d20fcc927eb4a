"""Clients that have nothing of ours but the server's reflection, or the .proto files."""

import base64
import json
import re
import shutil

import numpy as np

from tests.deploy.programs import ROOT, output


def test_the_documented_grpcurl_commands_work_by_reflection_alone(program, server):
    program("grpcurl")
    blocks = re.findall(r"```sh\n(grpcurl .*?)```", (ROOT / "docs/clients.md").read_text(), re.S)
    listing, stateless, trained = (
        output("sh", "-ec", block.replace("localhost:50051", server.address)) for block in blocks
    )

    assert {"bnserve.v1.BatchNormService", "bnserve.v1.SessionService"} <= set(listing.split())
    y = np.frombuffer(base64.b64decode(json.loads(stateless)["y"]["data"]), "<f4")
    np.testing.assert_allclose(y, [-0.999995, 0.999995], rtol=1e-6)
    assert '"updated": true' in trained


def test_the_node_example_trains_and_infers(program, server, tmp_path):
    example = shutil.copytree(ROOT / "examples/node", tmp_path / "examples/node")
    protos = "protos/bnserve_protos/v1"
    shutil.copytree(ROOT / protos, tmp_path / protos, ignore=shutil.ignore_patterns("*.py*"))
    output(program("npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=example)

    printed = json.loads(output(program("node"), "normalize.js", server.address, cwd=example))

    inferred = (np.array([[9, 0], [11, 4]]) - [1, 0.2]) / np.sqrt([1, 1.3])
    np.testing.assert_allclose(printed["trained"], [-1, -1, 1, 1], rtol=1e-5)
    np.testing.assert_allclose(printed["inferred"], inferred.ravel(), rtol=1e-5)
