"""The commands that ask on a terminal before they discard statistics."""

import os
import sys

import pytest

from bnserve_server.cli import app


@pytest.fixture
def on_terminal(server, monkeypatch, capsys):
    """Runs a command at which a person types `answer`, and returns its status and its question."""

    def run(answer, *arguments):
        keyboard, terminal = os.openpty()
        with os.fdopen(keyboard, "w") as keys, os.fdopen(terminal) as stdin:
            print(answer, file=keys, flush=True)
            monkeypatch.setattr(sys, "stdin", stdin)
            with pytest.raises(SystemExit) as ending:
                app([*map(str, arguments), "--address", server.address])
        return ending.value.code, capsys.readouterr().err

    return run


@pytest.fixture
def net(client, model):
    for layer in ("bn1", "bn2"):
        client.session(model, layer, channels=1).observe([[1.0], [3.0]])
    client.model(model).snapshot("old")
    return client.model(model)


@pytest.mark.parametrize(
    ("command", "loss"),
    [
        ("rm {}", "the model {}: bn1 and 1 other layer (batches: 1,"),
        ("rm {} bn2", "the model {}: bn2 (batches: 1,"),
        ("rm {} --snapshot old", "the snapshot old of {}: bn1 and 1 other layer"),
        ("restore {} old", "the model {}: bn1 and 1 other layer"),
    ],
)
@pytest.mark.parametrize(("answer", "flags"), [("y", []), ("n", ["--yes"])])
def test_a_command_says_what_it_will_discard_and_asks(
    on_terminal, net, command, loss, answer, flags
):
    arguments = command.format(net.name).split()

    status, question = on_terminal("", *arguments)
    assert (status, net.history()) == (1, [])
    assert loss.format(net.name) in question

    status, question = on_terminal(answer, *arguments, *flags)
    assert (status, len(net.history()), "Go on?" in question) == (0, 1, not flags)


def test_recovery_asks_only_about_what_it_would_overwrite(on_terminal, net, client, tmp_path):
    client.backup(tmp_path / "backup")
    net.delete(snapshot="old")

    status, question = on_terminal("n", "recover", tmp_path / "backup", "--overwrite")

    assert (status, net.snapshots()) == (1, [])
    assert f"the model {net.name}: bn1 and 1 other layer" in question
    assert f"old of {net.name}" not in question


def test_a_missing_model_or_snapshot_is_an_error_and_no_question(on_terminal, net):
    for arguments in ("rm", f"{net.name}-absent"), ("restore", net.name, "absent"):
        status, said = on_terminal("y", *arguments)
        assert (status, "does not exist" in said, "Go on?" in said) == (1, True, False)
