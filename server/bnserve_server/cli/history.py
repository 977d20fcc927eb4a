"""`bnserve history` and `bnserve undo`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from bnserve_server.cli import output
from bnserve_server.cli.models import Model

if TYPE_CHECKING:
    from bnserve import Client, HistoryEntry


def history(client: "Client", model: Model, as_json: output.Json = False) -> None:
    """List who replaced a model's statistics, and when, the newest first."""
    entries = client.model(model).history()
    if as_json:
        output.dump(entries)
    elif entries:
        output.table(("entry", "time", "caller", "action", "layers", "undo"), map(_row, entries))
    else:
        output.say(f"No replacement of {model} is on record.")


def undo(
    client: "Client",
    model: Model,
    entry: Annotated[int | None, Argument(help="An entry of `history`, if not the latest.")] = None,
    as_json: output.Json = False,
) -> None:
    """Take back a model's latest replacement. Run it again to go further back."""
    with output.progress("Undoing"):
        undone = client.model(model).undo(entry)
    what = f"{undone.action} of {_layers(undone)} by {undone.caller} at {output.time(undone.time)}"
    output.report(as_json, undone, f"Took back entry {undone.id}: the {what}.")


def _row(entry: "HistoryEntry") -> tuple[object, ...]:
    action = f"undo {entry.undoes}" if entry.undoes else entry.action
    status = "undone" if entry.undone else "possible" if entry.kept else "-"
    return entry.id, output.time(entry.time), entry.caller, action, _layers(entry), status


def _layers(entry: "HistoryEntry") -> str:
    layers = output.some_layers(entry.layers)
    return f"{layers} in the snapshot {entry.snapshot}" if entry.snapshot else layers
