"""Programs that are interrupted, or that end, in the middle of their calls."""

import subprocess
import sys

import pytest

START = """
import itertools, random, signal, sys
import numpy as np
import bnserve

client = bnserve.connect(sys.argv[1], shared_memory=sys.argv[3] == "True", timeout=10)
bn = client.session(sys.argv[2], channels=4)
x = np.random.default_rng(0).random((4000, 4))
"""

INTERRUPTED = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
bn.observe(x)
expected = bn.forward(x[:8]).y
for _ in range(150):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            bn.forward(x[:8])
    except KeyboardInterrupt:
        pass
    assert (bn.forward(x[:8]).y == expected).all()
"""

UNFINISHED = """
results = bn.stream(itertools.repeat(x), training=True)
next(results)
"""


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize(
    ("ending", "runs"), [(INTERRUPTED, 1), (UNFINISHED, 3)], ids=["interrupted", "unfinished"]
)
def test_the_program_goes_on_and_exits(server, model, shared_memory, ending, runs):
    command = [sys.executable, "-c", START + ending, server.address, model, str(shared_memory)]
    for _ in range(runs):
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
