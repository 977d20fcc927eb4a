"""Talking to the programs that deployments are made of."""

import contextlib
import subprocess
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def output(*command, **options):
    """What a command prints, provided that it succeeds."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def succeeds(*command, **options):
    return subprocess.run(command, capture_output=True, **options).returncode == 0


def fetch(url):
    """A page, or None while it is not there."""
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10) as page:
        return page.read()
    return None
