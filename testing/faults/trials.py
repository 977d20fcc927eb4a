"""Writers of every kind feed a pooled session, while another client may replace its statistics."""

import contextlib
import functools
import gc
import itertools
import math
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bnserve
from testing.faults import program
from testing.faults.ledger import TAGS, Ledger, Sample, tagged
from testing.faults.program import retry_while_full

ROOT = Path(__file__).parents[2]
_WRITERS = 4
_AWAY = bnserve.Unavailable, bnserve.DeadlineExceeded


class Route(NamedTuple):
    """A way to a server."""

    address: str
    direct: bool = True
    shared_memory: bool = False

    def connect(self, **options):
        return bnserve.connect(**self._asdict(), **options)


class Writer:
    """Each public method writes `tags` in one way, and records what it is told."""

    def __init__(self, name, route, model, tags, seed):
        self.samples = [Sample(tag, name, math.inf) for tag in tags]
        self._route, self._model, self._random = route, model, random.Random(seed)

    def remote(self):
        with self._route.connect() as client:
            bn = retry_while_full(client.session, self._model)
            for sample in self.samples:
                with _allowing():
                    _take(sample, time.monotonic(), bn.observe)
                    sample.promised = True

    def stream(self):
        """Leave each stream early, and go on with the same source."""
        with self._route.connect() as client:
            bn, source = retry_while_full(client.session, self._model), iter(self.samples)
            taken = [None]
            while taken:
                taken, informed = [], time.monotonic()
                batches = (taken.append(sample) or tagged(sample.tag) for sample in source)
                with _allowing(), contextlib.closing(bn.stream(batches, update=True)) as results:
                    next(results, None)
                    results.close()
                    for sample in taken:
                        sample.informed, sample.taken = informed, time.monotonic()
                        sample.promised = True

    def ranks(self):
        """Write in sync rounds. One that the server has forgotten must fail, not count again."""

        def rank(sample, round, number):
            sync = bnserve.Sync(self._model, round, number, 2, timeout=3)
            with _allowing("RETRY_EXPIRED", "SYNC_TIMEOUT"):
                _take(sample, time.monotonic(), functools.partial(bn.observe, sync=sync))
                sample.promised = True

        with self._route.connect() as client, ThreadPoolExecutor(2) as threads:
            bn = retry_while_full(client.session, self._model)
            for first in range(0, len(self.samples), 2):
                pair = self.samples[first : first + 2]
                list(threads.map(rank, pair, [pair[0].tag] * 2, (0, 1)))

    def block(self):
        with _allowing(), self._route.connect() as client:
            with self._copy(client) as near:
                self._gather(near)
            self._promise()

    def short_timeout(self):
        """Buffer with a timeout that most faults outlast, and flush until that succeeds."""
        with (
            contextlib.suppress(*_AWAY),
            self._route.connect(timeout=0.5) as client,
            self._copy(client) as near,
        ):
            self._gather(near, contextlib.suppress(*_AWAY))
            while not self.samples[0].promised:
                with contextlib.suppress(*_AWAY):
                    near.flush()
                    self._promise()
                time.sleep(0.02)

    def unclosed(self):
        with _allowing():
            with self._route.connect() as client:
                self._gather(near := self._copy(client).__enter__())
            self._promise()
            del near

    def collected(self):
        with _allowing():
            with self._route.connect() as client:
                self._gather(self._copy(client).__enter__())
                gc.collect(1)
            self._promise()

    def process(self, start, ending):
        by_tag = {sample.tag: sample for sample in self.samples}
        arguments = (
            start,
            ending,
            self._route.address,
            self._model,
            str(min(by_tag)),
            str(max(by_tag)),
        )
        command = [sys.executable, "-X", "faulthandler", "-m", program.__name__, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, bufsize=0, **pipes) as process:
            pid = process.stdout.readline()
            assert pid, process.stderr.read()
            if ending.startswith("SIG"):
                time.sleep(self._random.uniform(0, 0.03))
                os.kill(int(pid), getattr(signal, ending))
            try:
                printed, said = process.communicate(timeout=150)
            except subprocess.TimeoutExpired:
                os.kill(int(pid), signal.SIGABRT)  # It prints where each thread stands.
                raise AssertionError(f"it hung: {process.communicate()[1].decode()}") from None
        for tag, informed, taken in map(bytes.split, printed.splitlines()):
            sample = by_tag[int(tag)]
            sample.informed, sample.taken = float(informed), float(taken)
            sample.promised = b"not be stored" not in said

    def _copy(self, client):
        bn = retry_while_full(client.session, self._model)
        self._informed = time.monotonic()
        return bn.local(flush_every=self._random.choice([0.01, 0.1, math.inf]))

    def _gather(self, near, excuse=None):
        for sample in self.samples:
            _take(sample, self._informed, functools.partial(near.forward, update=True))
            time.sleep(0.003)
            if self._random.random() < 0.05:
                with excuse or _allowing():
                    asked = time.monotonic()
                    near.flush()
                    self._informed = asked

    def _promise(self):
        for sample in self.samples:
            sample.promised = True


def _take(sample, informed, call):
    sample.informed = informed
    call(tagged(sample.tag))
    sample.taken = time.monotonic()


@contextlib.contextmanager
def _allowing(*reasons):
    """Let a writer be told that the disk is full, or of an outage for one of `reasons`."""
    try:
        yield
    except _AWAY as error:
        if error.reason not in ("STORE_FAILED", *reasons):
            raise


THREADS = {
    way.__name__: way
    for way in (
        Writer.remote,
        Writer.stream,
        Writer.ranks,
        Writer.block,
        Writer.short_timeout,
        Writer.unclosed,
        Writer.collected,
    )
}
PROCESSES = {
    f"{start} {ending}": functools.partial(Writer.process, start=start, ending=ending)
    for start, ending in itertools.product(program.STARTS, program.ENDINGS)
}
WAYS = THREADS | PROCESSES


class Trials:
    """Runs one trial after another, and adds their ledgers to `history`."""

    def __init__(self, routes, history, folder, seed):
        self._routes, self._history, self._folder = routes, history, folder
        self._random = random.Random(seed)

    def work(self, processes, stop):
        """Run trials until `stop` is set and every kind of writer has had its turn."""
        ways = [self._shuffled(THREADS), self._shuffled(processes)]
        with self._routes[0].connect() as client:
            for number in itertools.count():
                if stop.is_set() and number >= max(len(processes), len(THREADS)):
                    return
                kinds = [*itertools.islice(ways[0], _WRITERS - 1), *itertools.islice(ways[1], 1)]
                try:
                    self._trial(client, f"trial-{number}", kinds, replaces=number % 2)
                except Exception as error:
                    self._history.errors.append(f"trial: {error!r}")
                    return

    def _trial(self, client, name, kinds, replaces):
        bn = retry_while_full(client.session, name, channels=TAGS, averaging="pooled")
        model, ledger, file = client.model(name), Ledger(), self._folder / "empty.safetensors"
        retry_while_full(model.snapshot, "empty", request_id="empty")
        model.save(file)
        replacements = [
            bn.reset,
            functools.partial(bn.set, mean=np.zeros(TAGS), variance=np.ones(TAGS), count=1),
            functools.partial(model.restore, "empty"),
            functools.partial(model.load, file),
        ]

        def replace():
            asked = time.monotonic()
            self._random.choice(replacements)()
            ledger.replaced = asked, time.monotonic()

        with ThreadPoolExecutor(_WRITERS) as threads:
            running = {}
            for way, tags in zip(kinds, np.split(np.arange(TAGS), _WRITERS), strict=False):
                route = self._random.choice(self._routes)
                writer = Writer(way, route, name, tags.tolist(), self._random.random())
                ledger.samples += writer.samples
                running[threads.submit(WAYS[way], writer)] = way
            if replaces:
                time.sleep(self._random.uniform(0.05, 0.4))
                retry_while_full(replace)
        self._history.errors += [
            f"{way}: {done.exception()!r}" for done, way in running.items() if done.exception()
        ]
        # Unlike `bn.state()`, this reads the store. A replica's cache may be a second behind.
        state = model.states()[bn.layer]
        ledger.counted = state.count * state.mean
        self._history.ledgers.append(ledger)
        retry_while_full(model.delete, snapshot="empty", request_id="snapshot")
        retry_while_full(model.delete, request_id="model")

    def _shuffled(self, names):
        return itertools.cycle(self._random.sample(list(names), len(names)))
