"""The fault suite: workers write through proxies while faults are injected, and leave a history."""

import contextlib
import faulthandler
import functools
import random
import resource
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import bnserve
from testing.faults.history import CHANNELS, History, Read, fields_of
from testing.faults.proxy import Proxy
from testing.faults.trials import PROCESSES, Route, Trials
from testing.faults.workers import LAYERS, MODEL, STEPS, Worker
from testing.servers import ServerProcess, free_port, wait_until

FAULTS = ("kill", "cut", "drop", "fill", "jump", "outage")
"""`fill` needs a store in a file of the server's own."""
RARE = {"jump": 2, "outage": 5}
"""These take seconds, and so come only once in so many rounds."""
_STALL_SECONDS = 120
_LEAST_LOG_BYTES = 4_000_000
"""SQLite's log gets at least this long before it starts again from the top."""


def make_server(folder, **options):
    """Return a server whose clock can jump, and whose direct channel a proxy can relay."""
    return ServerProcess(folder, movable_clock=True, direct=f"127.0.0.1:{free_port()}", **options)


def run(servers, rounds, *, faults=FAULTS, steps=STEPS, processes=PROCESSES, seed=0):
    """Inject `rounds` rounds of `faults` into running `servers`, from `make_server`, on one store.

    Workers take `steps`, and trials run beside them with the kinds of `processes`, if any.
    Returns the history, for `history.violations`, and a tally of what really happened.
    """
    history, stop = History(), threading.Event()
    with servers[0].connect() as client:
        ids = {name: client.session(MODEL, name, channels=CHANNELS).id for name in LAYERS}
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(*servers, direct=True)) for _ in range(3)]
        routes = [Route(proxy.address, direct=proxy is not proxies[2]) for proxy in proxies]
        routes.append(Route(servers[0].address, shared_memory=True))
        workers = [
            Worker(f"w{index}", [seed, index], route.connect, history, servers[0].folder)
            for index, route in enumerate(routes)
        ]
        jobs = [functools.partial(worker.work, steps) for worker in workers]
        if processes:
            trials = Trials(routes, history, servers[0].folder, seed)
            jobs.append(functools.partial(trials.work, processes))
        for job in jobs:
            thread = threading.Thread(target=job, args=(stop,), daemon=True)
            thread.start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        injector = _FaultInjector(servers, proxies, workers, history, random.Random(seed))
        for round in range(rounds):
            injector.inject([fault for fault in faults if round % RARE.get(fault, 1) == 0])

    tally = injector.tally + Counter(refusals=sum(worker.refusals for worker in workers))
    if tally["refusals"] and "fill" not in faults:
        history.errors.append(f"{tally['refusals']} writes were refused, with room on the disk")
    _read_the_end(servers[0].restart(), ids, history)
    tally["writes"] = len({(write.session, write.request) for write in history.writes})
    tally["promised"] = sum(len(ledger.must_count()) for ledger in history.ledgers)
    tally["replaced"] = sum(len(ledger.must_not_count()) for ledger in history.ledgers)
    return history, tally


@contextlib.contextmanager
def full_disk(server, nbytes=0):
    """Keep the server from writing any file beyond `nbytes`, for the length of the block."""
    before = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, before)


class _FaultInjector:
    def __init__(self, servers, proxies, workers, history, rng):
        self.tally = Counter()
        self._servers, self._proxies, self._workers = servers, proxies, workers
        self._history, self._random = history, rng

    def inject(self, faults):
        for fault in self._random.sample(faults, len(faults)):
            self._await_a_step_of_each()
            time.sleep(self._random.uniform(0, 0.05))
            getattr(self, f"_{fault}")()
            self.tally[fault] += 1

    def _kill(self):
        # Replies lost just before the kill make writes that are stored and not yet acknowledged.
        proxy, server = self._random.choice(self._proxies), self._random.choice(self._servers)
        proxy.drop_replies()
        time.sleep(self._random.uniform(0, 0.02))
        server.kill()
        proxy.cut()
        server.start()

    def _cut(self):
        """Cut one proxy now, and another after some bytes, which is mostly inside a tensor."""
        other, proxy = self._random.sample(self._proxies, 2)
        other.cut()
        self._await_more(
            lambda: proxy.faults["cut"], lambda: proxy.cut_after(self._random.randrange(1 << 21))
        )

    def _drop(self):
        for proxy in self._proxies:
            proxy.drop_replies()
        time.sleep(0.1)
        for proxy in self._proxies:
            proxy.cut()

    def _fill(self):
        """Fill the disk: half of the time inside SQLite's log, so a commit is written in part."""
        server = self._random.choice(self._servers)
        logged = Path(f"{server.options['store']}-wal").stat().st_size
        end = min(logged + self._random.randrange(200_000), _LEAST_LOG_BYTES)
        clear_of_the_log = end > server.log.stat().st_size + 100_000
        with full_disk(server, end if clear_of_the_log and self._random.random() < 0.5 else 0):
            self._await_more(lambda: sum(worker.refusals for worker in self._workers))

    def _jump(self):
        """Move the clocks an hour ahead while replies are lost, and perhaps two back after it."""

        def move(seconds=3600):
            for server in self._servers:
                server.move_clock(seconds)

        with self._no_sync_rounds():
            self._lose_replies_past_the_retention(move)
        if self._random.random() < 0.5:
            self._await_a_step_of_each()
            move(-7200)

    def _outage(self):
        """Shorten the retention for a while, so that a real outage can outlast it."""
        with self._no_sync_rounds():
            for server in self._servers:
                server.options["retention_seconds"] = 0.5
                server.restart()
            time.sleep(0.7)  # The clients come back.
            self._lose_replies_past_the_retention()
            for server in self._servers:
                del server.options["retention_seconds"]
                server.restart()

    def _lose_replies_past_the_retention(self, hurry=lambda: None):
        for proxy in self._proxies:
            proxy.drop_replies()
        time.sleep(0.1)
        self._servers[0].outlast_retention(hurry)
        for proxy in self._proxies:
            proxy.cut()

    @contextlib.contextmanager
    def _no_sync_rounds(self):
        """Hold back the workers' sync rounds, as a worker must learn the version of each write."""
        with contextlib.ExitStack() as stack:
            for worker in self._workers:
                stack.enter_context(worker.syncing)
            yield

    def _await_a_step_of_each(self):
        """Wait until no worker lacks a lost reply, so that a refused write was never made."""
        before = [(worker, worker.steps) for worker in self._workers]
        self._await(lambda: all(worker.steps > steps for worker, steps in before))

    def _await_more(self, count, cause=lambda: None):
        before = count()
        cause()
        self._await(lambda: count() > before)

    def _await(self, condition):
        try:
            wait_until(lambda: condition() or self._history.errors, _STALL_SECONDS)
        except AssertionError:
            faulthandler.dump_traceback(sys.__stderr__)
            self._history.errors.append(f"the workers stalled after {dict(self.tally)}")


def _read_the_end(server, ids, history):
    """Record the final states, from a restarted server that has only the store to go by."""
    with server.connect() as client:
        for name, state in client.model(MODEL).states().items():
            history.final[ids[name]] = state.version
            history.reads.append(Read(ids[name], state.version, fields_of(state)))
        if (left := client.models()) != [bnserve.ModelSummary(MODEL, None, len(LAYERS))]:
            history.errors.append(f"all else was deleted, and yet the store holds {left}")
