"""Giving a command options that are listed elsewhere, each with its BNSERVE_* variable."""

import difflib
import inspect
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

_NOT_OPTIONS = re.compile(r"BNSERVE_(TEST_|(\w+_)?(SERVICE_(HOST|PORT)|PORT_\d+_|PORT=\w+://))")
"""The tests' variables, and those that Kubernetes sets for a Service with a name like ours."""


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


def check_variables(context: Any) -> None:
    """Refuse a BNSERVE_* variable that no command reads. It may be a misspelt security option."""
    from bnserve_kernels.errors import InvalidArgument

    commands = context.find_root().command.commands.values()
    known = {flag.envvar for command in commands for flag in command.params if flag.envvar}
    for name in sorted(os.environ.keys() - known):
        setting = f"{name}={os.environ[name]}"
        if name.upper().startswith("BNSERVE_") and not _NOT_OPTIONS.match(setting):
            [nearest] = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
            raise InvalidArgument(
                f"the variable {name} is no option of bnserve: correct or unset it. The nearest "
                f"is {nearest}"
            )


def _trimmed(value: Any) -> Any:
    """Drop the white space around a value, such as the CR that a file from Windows leaves."""
    return type(value)(str(value).strip()) if isinstance(value, str | Path) else value
