"""Group commit: one job's fault is its own, and no job waits beyond its deadline."""

import asyncio
import contextlib
import random
import threading

import pytest

import bnserve
from bnserve_server.config import Config
from bnserve_server.services import Services
from bnserve_server.store import open_database


def run(store, test, **options):
    """Run the coroutine function `test` on a committer whose store has a table of numbers."""

    async def main():
        services = Services(Config(**options), database)
        try:
            await test(services.store, services.metrics)
        finally:
            await services.close()

    with contextlib.closing(open_database(store)) as database:
        database.execute("CREATE TABLE numbers (number BIGINT)")
        asyncio.run(main())
        return [number for (number,) in database.execute("SELECT number FROM numbers")]


def test_an_unexpected_exception_fails_only_its_own_write(store):
    faults = random.Random(0).choices(["none", "in the job", "at flush", "after commit"], k=40)

    async def test(committer, _):
        def write(number, transaction):
            committer.database.execute("INSERT INTO numbers VALUES (?)", [number])
            if faults[number] == "in the job":
                raise KeyError(number)
            if faults[number] == "at flush":
                transaction.flush = lambda: 1 / 0
            if faults[number] == "after commit":
                transaction.on_commit.append(lambda: 1 / 0)
            return number

        writes = [committer.write(lambda t, n=n: write(n, t), ["net"]) for n in range(len(faults))]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        assert [outcome for outcome in outcomes if type(outcome) is not bnserve.Error] == sound

    sound = [number for number, fault in enumerate(faults) if fault in ("none", "after commit")]
    assert run(store, test) == sound


def test_a_hung_disk_fails_writes_in_time_and_those_that_waited_are_never_made(tmp_path):
    async def test(committer, metrics):
        def insert(number):
            return committer.database.execute("INSERT INTO numbers VALUES (?)", [number])

        released = threading.Event()
        hung = committer.write(lambda _: released.wait(30), ["net"])
        await asyncio.sleep(0.05)
        queued = committer.write(lambda _: insert(1), ["net"])
        for write in (hung, queued):
            with pytest.raises(bnserve.Unavailable, match="--stall-seconds"):
                await write
        assert metrics.store_up[()] == 0

        released.set()
        await committer.write(lambda _: insert(2), ["net"])
        assert metrics.store_up[()] == 1

    assert run(str(tmp_path / "store.sqlite"), test, stall_seconds=0.4) == [2]
