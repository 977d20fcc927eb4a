import contextlib
import subprocess

import pytest


@pytest.fixture(scope="package")
def daemon(tmp_path_factory):
    """Runs a command for the length of a `with` block, with its output in a log file."""

    @contextlib.contextmanager
    def run(*command, **options):
        with (tmp_path_factory.mktemp("daemon") / "log").open("w+") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, **options)
            try:
                yield process
            finally:
                process.kill()
                process.wait()
                log.seek(0)
                print(log.read()[-4000:])

    return run
