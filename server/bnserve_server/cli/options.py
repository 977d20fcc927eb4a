"""Giving a command options that are listed elsewhere, each with its BNSERVE_* variable."""

import inspect
from typing import Annotated, Any

import typer


def option(name: str, kind: Any, default: Any, text: str, **settings: Any) -> inspect.Parameter:
    flag = typer.Option(
        f"--{name.replace('_', '-')}", envvar=f"BNSERVE_{name.upper()}", help=text, **settings
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=Annotated[kind, flag])


def declare(command: Any, parameters: list[inspect.Parameter]) -> None:
    """Typer reads a command's options from its signature."""
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
