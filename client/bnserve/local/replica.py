"""A local replica of one session: the server's last state, and the batches gathered since."""

import dataclasses
import logging
from dataclasses import dataclass

from bnserve.calls import sessions
from bnserve.calls.observations import Observation, observe_many
from bnserve.handles import Written
from bnserve.queue import is_fatal
from bnserve.transport.call import Plan
from bnserve_kernels import checks, pooling, running
from bnserve_kernels.errors import Error, NotFound
from bnserve_kernels.results import Moments
from bnserve_kernels.running import VECTORS, Fields, Skip, State
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record

_logger = logging.getLogger("bnserve")


@dataclass(slots=True, eq=False)
class View:
    """An immutable state of a replica."""

    record: Record
    """The newest session that the server has told of."""
    sent: Observation | None
    """The batches that are on their way to the server."""
    added: Moments
    batches: int
    """The buffer, and how many batches it gathers."""
    state: State | None
    """`record.state` with `sent` and `added` in it. None until somebody needs it."""
    refusal: Error | None
    """What every call raises, once the replica has stopped."""


class Replica:
    """A session's local copy. It takes no lock, so a signal handler can flush it.

    Each change builds a new `View` and swaps it in, or starts again if another came first.
    """

    def __init__(self, record: Record, written: Written, flush_every: float) -> None:
        self.model, self.flush_every, self._written = record.model, flush_every, written
        self._empty = pooling.no_moments(record.settings.channels)
        self.view = View(record, None, self._empty, 0, None, None)
        self._failure: Error | None = None

    @property
    def unsent(self) -> int:
        view = self.view
        return view.batches + (view.sent.batches if view.sent else 0)

    @property
    def is_stopped(self) -> bool:
        return self.view.refusal is not None

    def swap(self, old: View, new: View) -> bool:
        """Make `new` the view if `old` still is. Say whether it was."""
        # CPython runs other threads and signal handlers only at calls and loops, so this is atomic.
        self.view, is_swapped = (new, True) if self.view is old else (self.view, False)
        return is_swapped

    def current(self) -> tuple[View, State]:
        """Return the view and its state. Raises if the replica has stopped."""
        view = self.view
        while view.state is None:
            self.swap(view, dataclasses.replace(view, state=_state_of(view)))
            view = self.view
        if view.refusal:
            raise view.refusal.copy()
        return view, view.state

    def is_behind(self, view: View) -> bool:
        """Say whether this client has itself begun a later epoch of the session."""
        return self._written.epochs.get(view.record.id, 0) > view.record.epoch

    def add(self, batch: Moments) -> tuple[State, Skip | None] | None:
        """Buffer `batch`. Return the state and why it was left out, or None if it can't wait."""
        while True:
            view, state = self.current()
            record = view.record
            if record.settings.averaging != "pooled":
                return None
            if record.frozen:
                return state, "frozen"
            both = pooling.add(state, record.settings, view.added, batch)
            if isinstance(both, str):
                return state, both
            if self.swap(view, View(record, view.sent, both[1], view.batches + 1, both[0], None)):
                return both[0], None

    def stop(self, error: Error) -> None:
        while not (view := self.view).refusal:
            self.swap(view, dataclasses.replace(view, refusal=error))

    def accept(self, record: Record, answers: Observation | None = None) -> None:
        """Adopt the server's `record`. `answers` is the observation that it acknowledges."""
        while True:
            view = self.view
            known, sent = view.record, None if answers else view.sent
            new = dataclasses.replace(view, sent=sent, state=None)
            if record.epoch > known.epoch:
                new.record, new.added, new.batches = record, self._empty, 0
            # With batches on their way, there is no telling whether another record holds them.
            elif not sent and record.state.version >= known.state.version:
                new.record = record
            elif not answers:
                return
            if self.swap(view, new):
                return

    def flushing(self, *, fresh: bool = False) -> Plan[None]:
        """Send the buffer, and catch up with other clients unless the replica has stopped."""
        sent = self._take()
        try:
            if sent:
                yield from self._sending(sent)
            elif not self.is_stopped:
                ref = self._written.ref(self.view.record, fresh=fresh)
                self.accept((yield from sessions.fetch(ref)))
        except Error as error:
            if sent:
                self._failure = error.copy()
            if is_fatal(error):
                self.stop(error.copy())
            raise
        finally:
            if sent and self.view.sent is sent:
                self.accept(self.view.record, sent)

    def raise_failure(self) -> None:
        """Raise, once, the error of a flush that lost its batches."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _take(self) -> Observation | None:
        while (view := self.view).batches:
            sent = Observation(view.record, view.added, view.batches)
            if self.swap(view, View(view.record, sent, self._empty, 0, view.state, view.refusal)):
                return sent
        return None

    def _sending(self, sent: Observation) -> Plan[None]:
        known = sent.session
        [update], records = yield from observe_many(self.model, [sent])
        if not (record := records.get(known.layer)):
            raise NotFound(f"the session {known} was deleted", "NO_SESSION")
        self._written.note(record.id, record.state.version, record.epoch)
        self.accept(record, sent)
        if update.skipped:
            why = values.SKIP_NAMES[update.skipped].replace("_", " ")
            _logger.warning("the session %s left out %d batches as %s", known, sent.batches, why)


def _state_of(view: View) -> State:
    state, settings = view.record.state, view.record.settings
    vectors: Fields = {
        name: checks.vector(name, getattr(state, name), settings.channels) for name in VECTORS
    }
    state, sent = dataclasses.replace(state, **vectors), view.sent
    gathered = [(view.added, view.batches)]
    if sent and sent.session.epoch == view.record.epoch:
        gathered.insert(0, (sent.moments, sent.batches))
    for moments, batches in gathered:
        if isinstance(merged := running.update(state, settings, moments, batches), State):
            state = merged
    return state
