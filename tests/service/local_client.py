"""A client whose tensors go through `local()` copies, while a second client makes every other call.

So each `set`, `reset` and `freeze` happens behind the copy's back, and each `state()` is the stored
one. The copy is flushed only where the manual says that it lags.
"""

import functools
import math

import bnserve


class LocalClient(bnserve.Client):
    def __init__(self, address):
        super().__init__(address)
        self._other = bnserve.connect(address)

    def session(self, model, layer="default", **settings):
        remote = self._other.session(model, layer, **settings)
        near = super().session(model, layer).local(flush_every=math.inf)
        return _Session(near.__enter__(), remote)

    def close(self):
        super().close()
        self._other.close()


class _Session:
    def __init__(self, near, remote):
        self._near, self._remote = near, remote
        self.backward = near.backward
        self.forward = functools.partial(self._call, near.forward, False)
        self.observe = functools.partial(self._call, near.observe, True)

    def __getattr__(self, name):
        return getattr(self._remote, name)

    def stream(self, batches, **options):
        self._near.flush()
        return self._near.stream(batches, **options)

    def _call(self, method, updates, x, **options):
        updates = options.get("update", options.get("training", updates))
        buffers = self._remote.settings.averaging == "pooled"
        if buffers or not updates:
            self._near.flush()
        result = method(x, **options)
        if buffers and updates:
            self._near.flush()
        return result
