"""Every kind of write under every kind of fault; and the checker itself."""

import copy
import dataclasses

import pytest

from testing.faults import suite
from testing.faults.history import Batch, violations
from testing.faults.ledger import Ledger

ROUNDS = 4
PROCESSES = ["plain SIGINT", "plain SIGTERM", "fork return", "fork raise", "spawn exit"]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    with suite.make_server(tmp_path_factory.mktemp("suite")) as server:
        return suite.run([server], ROUNDS, processes=PROCESSES)


@pytest.fixture
def history(outcome):
    return outcome[0]


def kinds(history):
    return {violation.partition(":")[0] for violation in violations(history)}


def test_nothing_is_lost_doubled_stale_or_torn_and_no_client_sees_a_kill(outcome):
    history, tally = outcome
    assert violations(history) == []
    assert [tally[fault] for fault in suite.FAULTS] == [ROUNDS] * 4 + [2, 1]
    assert min(tally["promised"], tally["replaced"]) > 0
    assert tally["refusals"] >= ROUNDS
    assert len(history.model_writes) >= 8


def test_the_checker_catches_a_write_that_was_made_again_unseen(history):
    session = history.writes[0].session
    final = history.final | {session: history.final[session] + 1}
    assert kinds(history.but(final=final)) == {"twice"}


@pytest.mark.parametrize(
    ("samples", "times", "kind"),
    [
        (Ledger.must_count, 0, "lost"),
        (Ledger.must_count, 2, "twice"),
        (Ledger.must_count, 1.01, "wrong"),
        (Ledger.must_not_count, 1, "stale"),
    ],
)
def test_the_checker_catches_one_miscounted_sample(history, samples, times, kind):
    ledger = copy.deepcopy(next(filter(samples, history.ledgers)))
    ledger.counted[samples(ledger)[0].tag] = times
    assert kinds(history.but(ledgers=[ledger])) == {kind}


def test_the_checker_catches_a_lost_last_write(history):
    session = history.writes[0].session
    assert "lost" in kinds(history.but(final=history.final | {session: history.final[session] - 1}))


def test_the_checker_catches_two_writes_that_got_one_version(history):
    lost = dataclasses.replace(history.writes[0], request="another")
    assert kinds(history.but(writes=[*history.writes, lost])) == {"lost"}


def test_the_checker_catches_a_torn_model(history):
    write = history.model_writes[0]
    session = next(iter(write))
    torn = write | {session: write[session] - 1}
    assert kinds(history.but(model_reads=[*history.model_reads, torn])) == {"torn"}


def test_the_checker_catches_batches_that_were_counted_in_part(history):
    def short(write):
        batch = dataclasses.replace(write.change, count=write.change.count - 1)
        return dataclasses.replace(write, change=batch)

    writes = [short(w) if isinstance(w.change, Batch) else w for w in history.writes]
    assert kinds(history.but(writes=writes)) == {"wrong"}


def test_the_checker_catches_a_wrong_output(history):
    wrong = dataclasses.replace(history.outputs[0], last_row=history.outputs[0].last_row + 1e-3)
    assert kinds(history.but(outputs=[wrong])) == {"wrong"}
