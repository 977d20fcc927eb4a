"""The `bnserve` command. Its modules import the client and the server only when a command runs."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from bnserve_server.cli import backups, drift, forward, history, listing, models, serve, status
from bnserve_server.cli.remote import remote

app = typer.Typer(
    help="Batch normalization as a service.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": str.strip,
    },
)
_BULKY = forward.forward, models.load, models.save, backups.backup, backups.recover
app.command()(serve.serve)
for command in (
    status.status,
    forward.forward,
    listing.ls,
    listing.show,
    drift.drift,
    models.load,
    models.save,
    models.snapshot,
    models.restore,
    models.merge,
    models.diff,
    models.reset,
    models.freeze,
    models.unfreeze,
    models.rm,
    history.history,
    history.undo,
    backups.backup,
    backups.recover,
):
    # Moving to the direct channel takes longer than a few small calls do.
    app.command()(remote(command, direct=command in _BULKY))


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        import importlib.metadata

        typer.echo(f"bnserve {importlib.metadata.version('bnserve')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Declare the options that come before a command."""


def main() -> None:
    # Imports are most of a command's time. Collecting among their objects, as they load and again
    # at exit, took a third of it, and OpenBLAS would spin threads that nothing here needs.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be in any script.
    app(prog_name="bnserve")
