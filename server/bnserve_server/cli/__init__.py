"""The `bnserve` command. Its modules import the client and the server only when a command runs."""

import io
import sys

import typer

from bnserve_server.cli import backups, forward, listing, models, serve
from bnserve_server.cli.remote import remote

app = typer.Typer(
    help="Batch normalization as a service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": str.strip,
    },
)
app.command()(serve.serve)
for command in (
    forward.forward,
    listing.ls,
    listing.show,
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
    backups.backup,
    backups.recover,
):
    app.command()(remote(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be in any script.
    app(prog_name="bnserve")
