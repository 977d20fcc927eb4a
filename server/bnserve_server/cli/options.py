"""Giving a command options that are listed elsewhere, each with its BNSERVE_* variable."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer


def option(name: str, kind: Any, default: Any, text: str, **settings: Any) -> inspect.Parameter:
    # The store's name is trimmed as it is opened, which first looks for a file of the exact name.
    settings |= {"help": text, "callback": None if name == "store" else _trimmed}
    flag = typer.Option(f"--{name.replace('_', '-')}", envvar=f"BNSERVE_{name.upper()}", **settings)
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=Annotated[kind, flag])


def declare(command: Any, parameters: list[inspect.Parameter]) -> None:
    """Give a command a signature, from which Typer reads its options."""
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def _trimmed(value: Any) -> Any:
    """Drop the white space around a value, such as the CR that a file from Windows leaves."""
    return type(value)(str(value).strip()) if isinstance(value, str | Path) else value
