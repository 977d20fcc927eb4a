"""`bnserve backup` and `bnserve recover`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from bnserve_server.cli import confirmation, output

if TYPE_CHECKING:
    from bnserve import Client, ModelSummary

Backup = Annotated[Path, Argument(help="The backup file.")]


def backup(
    client: "Client",
    file: Backup,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that exists.")] = False,
    as_json: output.Json = False,
) -> None:
    """Write every model and snapshot to one file."""
    with output.progress("Backing up") as progress:
        contents = client.backup(file, overwrite=overwrite, progress=progress)
    output.report(as_json, contents, f"Backed up {_tally(contents)} to {file}.")


def recover(
    client: "Client",
    file: Backup,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace models that exist.")] = False,
    yes: output.Yes = False,
    as_json: output.Json = False,
) -> None:
    """Bring back the models and snapshots of a backup."""
    if overwrite and confirmation.is_needed(yes):
        from bnserve.calls.backups import contents_of

        confirmation.ask(client, [(entry.model, entry.snapshot) for entry in contents_of(file)])
    with output.progress("Recovering") as progress:
        contents = client.recover(file, overwrite=overwrite, progress=progress)
    output.report(as_json, contents, f"Recovered {_tally(contents)} from {file}.")


def _tally(contents: "list[ModelSummary]") -> str:
    snapshots = sum(entry.snapshot is not None for entry in contents)
    models = output.counted(len(contents) - snapshots, "model")
    return f"{models} and {output.counted(snapshots, 'snapshot')}"
