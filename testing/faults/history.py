"""What clients were told, and a check of it against a plain NumPy model of a session.

Each write is acknowledged with the version that it made. So a session's writes must fill its
versions exactly, and replaying them in that order must give every state that anybody saw.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from testing.faults.ledger import Ledger

CHANNELS = 4
DECAY, EPSILON = 0.9, 1e-5
FIELDS = ("mean", "variance", "scale", "bias", "count", "batches")
_UNTRAINED = {"mean": np.zeros(CHANNELS), "variance": np.ones(CHANNELS), "count": 0, "batches": 0}
START = _UNTRAINED | {"scale": np.ones(CHANNELS), "bias": np.zeros(CHANNELS), "frozen": False}


@dataclass(frozen=True)
class Batch:
    """All that the model needs of an (N, CHANNELS) tensor."""

    count: int
    mean: np.ndarray
    variance: np.ndarray
    last_row: np.ndarray

    @classmethod
    def of(cls, x):
        columns = np.array(x.T, np.float64, order="C")
        return cls(len(x), columns.mean(1), columns.var(1), columns[:, -1].copy())


@dataclass(frozen=True)
class Write:
    session: str
    version: int
    request: str
    change: Batch | dict
    """A batch to average in, or fields to assign."""


@dataclass(frozen=True)
class Read:
    session: str
    version: int
    fields: dict


@dataclass(frozen=True)
class Output:
    """The last row of a training Forward's y."""

    session: str
    version: int
    batch: Batch
    last_row: np.ndarray


@dataclass
class History:
    writes: list[Write] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    model_writes: list[dict] = field(default_factory=list)
    """For each model-wide write, the version that it gave each session."""
    model_reads: list[dict] = field(default_factory=list)
    """For each model-wide read, snapshot and copy, the version that it saw of each session."""
    final: dict = field(default_factory=dict)
    """Each session's last version: at the end, or just before it was deleted."""
    ledgers: list[Ledger] = field(default_factory=list)
    """One for each session whose writers buffered their batches."""
    errors: list[str] = field(default_factory=list)
    """Whatever a client met that it should not have."""

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def reset():
    return dict(_UNTRAINED)


def fields_of(state):
    return {name: getattr(state, name) for name in FIELDS}


def violations(history):
    """List each broken promise as "kind: detail": error, lost, twice, stale, torn or wrong."""
    found = [f"error: {error}" for error in history.errors]
    found += [problem for ledger in history.ledgers for problem in ledger.violations()]
    writes = defaultdict(list)
    for write in history.writes:
        writes[write.session].append(write)
    states = {}
    for session, last in history.final.items():
        problems = list(_misnumbered(session, writes[session], last))
        found += problems
        if not problems:
            states[session] = _replay(writes[session])
    return [*found, *_unexplained(history, states), *_torn(history)]


def _misnumbered(session, writes, last):
    requests, versions = defaultdict(set), defaultdict(set)
    for write in writes:
        requests[write.version].add(write.request)
        versions[write.request].add(write.version)
    for request, made in versions.items():
        if len(made) > 1:
            yield f"twice: {request} made versions {sorted(made)} of {session}"
    for version, makers in requests.items():
        if len(makers) > 1 or version > last:
            yield f"lost: {sorted(makers)} got version {version} of {session}, which ends at {last}"
    for version in sorted(set(range(1, last + 1)) - requests.keys()):
        yield f"twice: no acknowledged write made version {version} of {session}"


def _replay(writes):
    """Return the state at each version."""
    changes = {write.version: write.change for write in writes}
    return list(itertools.accumulate(map(changes.get, sorted(changes)), _after, initial=START))


def _after(state, change):
    if isinstance(change, dict):
        return state | change
    if state["frozen"]:
        return state
    return state | {
        "mean": DECAY * state["mean"] + (1 - DECAY) * change.mean,
        "variance": DECAY * state["variance"] + (1 - DECAY) * change.variance,
        "count": state["count"] + change.count,
        "batches": state["batches"] + 1,
    }


def _unexplained(history, states):
    for seen in history.reads + history.outputs:
        if seen.session not in states:
            continue
        where = f"version {seen.version} of {seen.session}"
        if seen.version >= len(states[seen.session]):
            yield f"lost: a client saw {where}"
            continue
        state = states[seen.session][seen.version]
        if isinstance(seen, Output):
            batch = seen.batch
            normalized = (batch.last_row - batch.mean) / np.sqrt(batch.variance + EPSILON)
            if not np.allclose(seen.last_row, normalized * state["scale"] + state["bias"], 0, 1e-5):
                yield f"wrong: y at {where}"
            continue
        for name, value in seen.fields.items():
            if not np.allclose(value, state[name], 1e-10, 1e-10):
                yield f"wrong: {name} at {where} is {value}, not {state[name]}"


def _torn(history):
    """Yield each model-wide read or write that saw only part of a model-wide write."""
    cuts = history.model_writes + history.model_reads
    versions = functools.cache(lambda session: np.array([cut[session] for cut in cuts]))
    for write in history.model_writes:
        after = np.array([versions(session) >= version for session, version in write.items()])
        for index in np.flatnonzero(after.any(0) != after.all(0)):
            yield f"torn: {cuts[index]} holds only part of the write that made {write}"
