"""The token file, which the server and the client both read."""

import re
import shlex
from typing import NamedTuple

_TOKEN = re.compile(r"[!-~]+")
_OPTIONS = "name", "models", "max-bytes"
_STRAY_OPTION = re.compile(r"""(^|[ ,;"'])(name|models|max[-_]bytes) ?=""", re.IGNORECASE)
"""An option inside a token or a value. Passing over it would give a token more than was meant."""


class Line(NamedTuple):
    number: int
    token: str
    options: dict[str, str]


def lines_in(file: bytes) -> list[Line]:
    """Parse each line's token and options. Blank lines, and those that start with #, have none.

    No error quotes the line, which may hold a secret anywhere.
    """
    lines = []
    for number, line in enumerate(file.decode("utf-8-sig", errors="replace").splitlines(), start=1):
        token, *rest = line.split() or ["#"]
        if token.startswith("#"):
            continue
        if not is_token(token) or "\ufffd" in line:
            raise ValueError(f"line {number} is not a token of printable ASCII, saved as UTF-8")
        if _STRAY_OPTION.search(token):
            raise ValueError(f"line {number} needs a token first, and a space before each option")
        try:
            lines.append(Line(number, token, _options(" ".join(rest))))
        except ValueError as error:
            raise ValueError(f"line {number} has bad options: {str(error).lower()}") from None
    return lines


def tokens_in(file: bytes) -> list[str]:
    return [line.token for line in lines_in(file)]


def is_token(text: str) -> bool:
    return _TOKEN.fullmatch(text) is not None


def _options(text: str) -> dict[str, str]:
    words = shlex.shlex(text.replace(", ", ","), posix=True)
    words.whitespace_split, words.commenters, words.escape, words.quotes = True, "", "", '"'
    options: dict[str, str] = {}
    for word in words:
        key, _, value = word.partition("=")
        key = key.lower().replace("_", "-")
        if key not in _OPTIONS:
            raise ValueError("only name=, models= and max-bytes= may follow the token")
        if key in options or not (value and value.isprintable()):
            raise ValueError(f"give {key}= once, with a printable value right after it")
        if _STRAY_OPTION.search(value):
            raise ValueError("put a space between options, and no quotes around several")
        options[key] = value
    return options
