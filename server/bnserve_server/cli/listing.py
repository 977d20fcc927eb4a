"""`bnserve ls` and `bnserve show`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bnserve_server.cli import output

if TYPE_CHECKING:
    from bnserve import Client, SessionSummary

_SHOWN_CHANNELS = 16


def ls(
    client: "Client",
    model: Annotated[str | None, Argument(help="List this model's layers.")] = None,
    snapshot: Annotated[str | None, Option(help="As they are in this snapshot.")] = None,
    as_json: output.Json = False,
) -> None:
    """List the models and their snapshots, or one model's layers."""
    if model is None:
        _list_models(client, as_json)
        return
    layers = _layers(client, model, snapshot)
    if as_json:
        output.dump(layers)
    else:
        columns = (
            "layer",
            "channels",
            "convention",
            "averaging",
            "batches",
            "version",
            "status",
            "written",
            "samples",
        )
        output.table(columns, map(_row, layers))


def show(
    client: "Client",
    model: Annotated[str, Argument(help="The model's name.")],
    layer: Annotated[str | None, Argument(help="The layer's name. By default, 'default'.")] = None,
    as_json: output.Json = False,
) -> None:
    """Show one session's settings and state.

    With no LAYER, a model that has no layer named 'default' has its layers listed.
    """
    from bnserve import NotFound
    from bnserve.calls import sessions
    from bnserve.drivers.threads import run
    from bnserve_kernels.running import VECTORS
    from bnserve_protos.wire.values import choices_of

    try:
        session = client.session(model, "default" if layer is None else layer)
    except NotFound:
        if layer is None:
            ls(client, model, as_json=as_json)
            return
        message = (
            f"the session {model!r}/{layer!r} does not exist: `bnserve ls` lists those that do"
        )
        raise NotFound(message) from None
    record = run(client.connection, sessions.record(session))
    if as_json:
        output.dump(record)
        return
    state = record.state
    facts = {"model": model, "layer": session.layer} | choices_of(record.settings)
    facts |= {"count": _span(state.count), "batches": state.batches, "version": state.version}
    facts |= {
        "status": _status(record.frozen, state.primed),
        "written": output.time(record.written_at),
    }
    output.facts(facts)
    output.say("")
    vectors = [getattr(state, name).ravel() for name in VECTORS]
    shown = range(min(state.mean.size, _SHOWN_CHANNELS))
    output.table(("channel", *VECTORS), ([at, *(f"{v[at]:.6g}" for v in vectors)] for at in shown))
    if state.mean.size > len(shown):
        output.say(f"and {state.mean.size - len(shown)} more, which --json lists")


def _list_models(client: "Client", as_json: bool) -> None:
    models: dict[str, dict[str, Any]] = defaultdict(lambda: {"layers": 0, "snapshots": []})
    for entry in client.models():
        if entry.snapshot is None:
            models[entry.model]["layers"] = entry.layers
        else:
            models[entry.model]["snapshots"].append(entry.snapshot)
    if as_json:
        output.dump([{"model": name} | model for name, model in models.items()])
    else:
        rows = (
            (name, model["layers"], ", ".join(model["snapshots"])) for name, model in models.items()
        )
        output.table(("model", "layers", "snapshots"), rows)


def _layers(client: "Client", model: str, snapshot: str | None) -> "list[SessionSummary]":
    from bnserve import NotFound

    if layers := client.model(model).layers(snapshot=snapshot):
        return layers
    raise NotFound(
        f"the model {model!r} "
        + (f"has no snapshot {snapshot!r}" if snapshot else "does not exist")
    )


def _row(layer: "SessionSummary") -> tuple[object, ...]:
    settings = layer.settings
    return (
        layer.layer,
        "×".join(map(str, settings.channels)) or 1,
        settings.convention,
        settings.averaging,
        layer.batches,
        layer.version,
        _status(layer.frozen, layer.primed),
        output.time(layer.written_at),
        _span(layer.count),
    )


def _status(frozen: bool, primed: bool) -> str:
    return "frozen" if frozen else "ready" if primed else "untrained"


def _span(count: Any) -> str:
    return str(count) if isinstance(count, int) else f"{count.min()} to {count.max()}"
