"""The token file, which the server and the client both read."""

import re

_TOKEN = re.compile(r"[!-~]+")


def tokens_in(file: bytes) -> list[str]:
    """Return a file's tokens, one a line. Blank lines and # comments are skipped."""
    lines = [line.strip() for line in file.decode("utf-8-sig", errors="replace").splitlines()]
    for number, line in enumerate(lines, start=1):
        if line and not line.startswith("#") and not is_token(line):
            raise ValueError(f"line {number} is not one token of printable ASCII, saved as UTF-8")
    return [line for line in lines if line and not line.startswith("#")]


def is_token(text: str) -> bool:
    return _TOKEN.fullmatch(text) is not None
