"""The question that a command asks on a terminal before it discards statistics."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import typer

from bnserve_server.cli import output

if TYPE_CHECKING:
    from bnserve import Client


def is_needed(yes: bool) -> bool:
    return not yes and sys.stdin is not None and sys.stdin.isatty()


def ask(
    client: "Client", places: Iterable[tuple[str, str | None]], layer: str | None = None
) -> None:
    """Say what is stored at each (model, snapshot), if anything, and exit unless told to go on."""
    if losses := [loss for place in places if (loss := _loss(client, *place, layer))]:
        typer.echo("This will discard:", err=True)
        for loss in losses:
            typer.echo(f"  {output.plain(loss)}", err=True)
        typer.confirm("Go on?", abort=True, err=True)


def _loss(client: "Client", model: str, snapshot: str | None, only: str | None) -> str:
    from bnserve import Unavailable

    place = f"the snapshot {snapshot} of {model}" if snapshot else f"the model {model}"
    try:
        listed = client.model(model).layers(snapshot=snapshot)
    except Unavailable as error:
        if error.reason != "STORE_DAMAGED":
            raise
        return f"{place}, which is damaged: {only or 'every layer'}"
    if not (layers := [each for each in listed if only in (None, each.layer)]):
        return ""
    names = output.some_layers([each.layer for each in layers])
    batches, written = max(each.batches for each in layers), max(each.written_at for each in layers)
    return f"{place}: {names} (batches: {batches}, last written: {output.time(written)})"
