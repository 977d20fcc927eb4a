"""A client that makes every kind of write at random, and records what it is told."""

import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.numpy

import bnserve
from testing.faults import history as model
from testing.faults.history import CHANNELS, Batch, Output, Read, Write

MODEL, LAYERS = "shared", ("a", "b", "c")
_ROWS = (8, 8, 8, 8, 4000, 4000, 150_000)
"""Inline, one chunk, and three chunks."""
_KEYS = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "bias": "bias"}


class Worker:
    def __init__(self, name, seed, connect, history, folder):
        self.steps = self.refusals = 0
        self.syncing = threading.Lock()
        """Held through a sync round, whose answer the server keeps only for the retention."""
        self._name, self._history, self._folder = name, history, folder
        self._random = np.random.default_rng(seed)
        self._ids = (f"{name}-{number}" for number in itertools.count())
        self._client, self._partner = connect(), connect()
        self._model = self._client.model(MODEL)
        self._sessions = {name: self._client.session(MODEL, name) for name in LAYERS}
        self._partners = {name: self._partner.session(MODEL, name) for name in LAYERS}

    def work(self, steps, stop):
        """Run all of `steps`, in one random order after another, until `stop` is set."""
        with self._client, self._partner:
            while not stop.is_set():
                for index in self._random.permutation(len(steps)):
                    bn = self._sessions[self._random.choice(LAYERS)]
                    try:
                        steps[index](self, bn, next(self._ids))
                    except Exception as error:
                        self._history.errors.append(f"{steps[index].__name__}: {error!r}")
                        return
                    self.steps += 1

    def train(self, bn, id):
        x = self._tensor()
        batch = Batch.of(x)
        result = self._retry_while_full(bn.forward, x, training=True, out=x, **self._id_or_not(id))
        self._normalized(bn, id, batch, result)

    def train_locally(self, bn, id):
        with bn.local(flush_every=math.inf) as near:
            self.read(bn, id)  # Others write meanwhile.
            self.observe(bn, next(self._ids))
            x = self._tensor()
            result = self._retry_while_full(near.forward, x, training=True, request_id=id)
        self._normalized(bn, id, Batch.of(x), result)

    def stream(self, bn, id):
        batches, refusals = [self._tensor() for _ in range(5)], self.refusals

        def run():
            versions = []
            for index, result in enumerate(bn.stream(batches, training=True, request_id=id)):
                batch = Batch.of(batches[index])
                self._normalized(bn, f"{id}/{index}", batch, result)
                versions.append(result.version)
            return versions

        versions = self._retry_while_full(run)
        assert versions == sorted(versions) or self.refusals > refusals, versions

    def observe(self, bn, id):
        x = self._tensor()
        self._counted(
            bn, id, Batch.of(x), self._retry_while_full(bn.observe, x, **self._id_or_not(id))
        )

    def sync(self, bn, id):
        shards = self._tensor(), self._tensor()

        def rank(handle, number):
            sync = bnserve.Sync(id, 0, number, 2)
            return self._retry_while_full(handle.forward, shards[number], training=True, sync=sync)

        with self.syncing, ThreadPoolExecutor(2) as ranks:
            results = list(ranks.map(rank, (bn, self._partners[bn.layer]), (0, 1)))
        for order, result in zip((shards[::-1], shards), results, strict=True):
            batch = Batch.of(np.concatenate(order))
            self._normalized(bn, id, batch, result)

    def set(self, bn, id):
        self._assigned(bn, id, fields := self._vectors(), bn.set, **fields)

    def reset(self, bn, id):
        self._assigned(bn, id, model.reset(), bn.reset)

    def freeze(self, bn, id):
        self._assigned(bn, id, {"frozen": True}, bn.freeze)
        self.observe(bn, next(self._ids))
        self._assigned(bn, next(self._ids), {"frozen": False}, bn.unfreeze)

    def read(self, bn, id):
        self._saw(bn, bn.state())
        self._saw_model(self._model.states())

    def create_and_delete(self, _, id):
        bn = self._retry_while_full(self._client.session, self._name, channels=CHANNELS)
        self.observe(bn, id)
        self._history.final[bn.id] = self._saw(bn, bn.state())
        self._retry_while_full(bn.delete, request_id=next(self._ids))

    def load(self, _, id):
        layers = {layer: self._vectors() for layer in LAYERS}
        tensors = {f"{n}.{_KEYS[k]}": v for n, fields in layers.items() for k, v in fields.items()}
        safetensors.numpy.save_file(tensors, path := self._folder / f"{self._name}.safetensors")
        self._retry_while_full(self._model.load, path, convention="onnx", **self._id_or_not(id))
        # The file has no count, so the session's no longer applies.
        self._wrote_model(id, {name: fields | {"count": 0} for name, fields in layers.items()})

    def snapshot_and_restore(self, bn, id):
        self._retry_while_full(self._model.snapshot, id, request_id=id)
        states = self._saw_model(self._model.states(snapshot=id))
        self.observe(bn, next(self._ids))
        self._retry_while_full(
            self._model.restore, id, **self._id_or_not(restore := next(self._ids))
        )
        self._wrote_model(restore, {name: model.fields_of(states[name]) for name in LAYERS})
        self._retry_while_full(self._model.delete, snapshot=id, request_id=next(self._ids))

    def copy(self, _, id):
        self._retry_while_full(self._model.copy, id, request_id=id)
        self._saw_model(self._client.model(id).states())
        self._retry_while_full(self._client.model(id).delete, request_id=next(self._ids))

    def _retry_while_full(self, write, *arguments, **options):
        """Repeat a write that a full disk refused, the one fault that a client sees."""
        while True:
            try:
                return write(*arguments, **options)
            except bnserve.Unavailable as error:
                if error.reason != "STORE_FAILED":
                    raise
                self.refusals += 1
                time.sleep(0.02)

    def _id_or_not(self, id):
        return {"request_id": id} if self._random.random() < 0.5 else {}

    def _tensor(self):
        shape = self._random.choice(_ROWS), CHANNELS
        return self._random.random(shape, np.float32) + np.float32(self._random.normal())

    def _vectors(self):
        return {name: self._random.uniform(0.5, 2, CHANNELS) for name in _KEYS}

    def _assigned(self, bn, id, change, write, **options):
        version = self._retry_while_full(write, **self._id_or_not(id), **options)
        self._history.writes.append(Write(bn.id, version, id, change))

    def _counted(self, bn, id, batch, outcome):
        self._history.reads.append(Read(bn.id, outcome.version, {"frozen": not outcome.updated}))
        if outcome.updated:
            self._history.writes.append(Write(bn.id, outcome.version, id, batch))

    def _normalized(self, bn, id, batch, result):
        self._counted(bn, id, batch, result)
        self._history.outputs.append(Output(bn.id, result.version, batch, result.y[-1].copy()))

    def _saw(self, bn, state):
        self._history.reads.append(Read(bn.id, state.version, model.fields_of(state)))
        return state.version

    def _saw_model(self, states):
        cut = {bn.id: self._saw(bn, states[name]) for name, bn in self._sessions.items()}
        self._history.model_reads.append(cut)
        return states

    def _wrote_model(self, id, layers):
        cut = {bn.id: self._client.written[bn.id] for bn in self._sessions.values()}
        self._history.model_writes.append(cut)
        for name, bn in self._sessions.items():
            self._history.writes.append(Write(bn.id, cut[bn.id], id, layers[name]))


STEPS = (
    Worker.train,
    Worker.train,
    Worker.train_locally,
    Worker.stream,
    Worker.observe,
    Worker.sync,
    Worker.set,
    Worker.reset,
    Worker.freeze,
    Worker.read,
    Worker.create_and_delete,
    Worker.load,
    Worker.snapshot_and_restore,
    Worker.copy,
)
