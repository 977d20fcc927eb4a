"""A program that buffers tagged samples in a copy that it never closes, and then ends.

python -m testing.faults.program START ENDING ADDRESS MODEL FIRST_TAG LAST_TAG

It prints its process id, and then each sample's tag, `informed` and `taken`.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import time

import bnserve
from testing.faults.ledger import tagged

STARTS = ("plain", "fork", "spawn")
ENDINGS = ("return", "exit", "raise", "SIGINT", "SIGTERM")
"""Its parent sends the signals. The handler of SIGTERM flushes, and skips all that runs at exit."""

_held = contextlib.ExitStack()


def say(*words):
    os.write(sys.stdout.fileno(), " ".join(map(str, words)).encode() + b"\n")


def gather(ending, address, model, first, last):
    def flush_and_leave(*_):
        try:
            near.flush()
        except bnserve.Error as error:
            print(f"the batches may not be stored: {error}", file=sys.stderr, flush=True)
        os._exit(0)

    def interrupt(*_):
        interrupts.append(KeyboardInterrupt())
        raise interrupts[0]

    interrupts = []
    bn, informed = open_session(address, model), time.monotonic()
    near = _held.enter_context(bn.local(flush_every=0.02 if ending == "SIGTERM" else math.inf))
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, flush_and_leave)
    say(os.getpid())
    for tag in range(int(first), int(last) + 1):
        near.observe(tagged(tag))
        say(tag, informed, time.monotonic())
    while ending.startswith("SIG"):
        near.state()
        if interrupts:  # Python drops an exception that is raised inside a finalizer or a callback.
            raise interrupts[0]
    if ending == "exit":
        sys.exit(3)
    if ending == "raise":
        raise KeyError("the program's own error")


def open_session(address, model):
    return retry_while_full(bnserve.connect(address, shared_memory=False).session, model)


def retry_while_full(write, *arguments, **options):
    """Repeat `write` for as long as the disk is full."""
    while True:
        try:
            return write(*arguments, **options)
        except bnserve.Unavailable as error:
            if error.reason != "STORE_FAILED":
                raise
            time.sleep(0.02)


def main(start, *arguments):
    if start == "plain":
        gather(*arguments)
    else:
        child = multiprocessing.get_context(start).Process(target=gather, args=arguments)
        child.start()
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
