import os

import pytest


@pytest.fixture(scope="session")
def device():
    """Where the device-neutral tests run: BNSERVE_TEST_DEVICE=cuda moves them to a GPU."""
    return os.environ.get("BNSERVE_TEST_DEVICE", "cpu")
