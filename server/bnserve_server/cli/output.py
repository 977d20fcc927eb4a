"""What commands print. Names are users' text, and reach the terminal as nothing but text."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before discarding anything.")]


def plain(value: object) -> str:
    """Spell out control characters, so that none can steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def say(text: str) -> None:
    typer.echo(plain(text))


def report(as_json: bool, data: object, text: str) -> None:
    if as_json:
        dump(data)
    else:
        say(text)


def dump(data: object) -> None:
    typer.echo(json.dumps(data, indent=2, default=_jsonable))


def facts(values: Mapping[str, object]) -> None:
    """Print a line for each name and its value."""
    for name, value in values.items():
        say(f"{name:<12}{value}")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table that is never cut or wrapped, so that a name can be copied from it."""
    from rich.cells import cell_len, set_cell_size

    cells = [
        [column.upper() for column in columns],
        *([plain(cell) for cell in row] for row in rows),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        typer.echo("  ".join(map(set_cell_size, row, widths)).rstrip())


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some_layers(layers: Sequence[str]) -> str:
    """Name the first layer, and count the rest."""
    rest = f" and {counted(len(layers) - 1, 'other layer')}" if layers[1:] else ""
    return layers[0] + rest if layers else "no layer"


def time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], object]]:
    """Show a progress bar, which pulses until it is told how many of how many are done."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    from bnserve_kernels.errors import Error

    try:
        yield
    except Error as error:
        print(f"bnserve: {plain(error)}", file=sys.stderr)
        raise typer.Exit(1) from None


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist()
