"""Sizes in bytes, as people write them in flags and token files."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse(text: str) -> int:
    """Parse a size: bytes, or a number with a unit such as MiB, Gi or GB."""
    if not (parts := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"expected a size such as 512MiB or 4GB, got {text!r}")
    number, prefix, binary = parts.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)
