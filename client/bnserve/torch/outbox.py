"""The batches of one forward pass through local layers, sent together to share one commit."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from bnserve.drivers import threads
from bnserve.local.parcel import Parcel, may_pass
from bnserve.local.ticker import tick
from bnserve.transport.connection import Connection
from bnserve_kernels.errors import Error
from bnserve_protos import v1 as pb

if TYPE_CHECKING:
    from bnserve.torch.mirror import Mirror

_IDLE_SECONDS = 1.0


class Outbox:
    """One for each converted net. Its lock also guards the net's mirrors."""

    def __init__(self, connection: Connection) -> None:
        self.lock = threading.RLock()
        self.mirrors: list[Mirror] = []
        self._connection = connection
        self._parcels: dict[Mirror, Parcel] = {}
        self._answers: dict[Mirror, pb.Update] = {}
        self._posted_at = 0.0

    def post(self, mirror: "Mirror", parcel: Parcel, may_wait: bool) -> None:
        """The pass's last layer sends for all. If some layer never runs, Backward does."""
        with self.lock:
            if mirror in self._parcels:
                self.flush()
            if not self._posted_at:
                tick(_IDLE_SECONDS, self._tick)
            self._parcels[mirror], self._posted_at = parcel, time.monotonic()
            to_come = (other for other in reversed(self.mirrors) if other not in self._parcels)
            if not (may_wait and any(other.is_updating for other in to_come)):
                self.flush()

    def flush(self) -> None:
        """Have every batch acknowledged and shown in its layer's buffers."""
        with self.lock:
            self._deliver(give_up=True)
            for mirror in list(self._parcels):
                parcel, update = self._parcels.pop(mirror), self._answers.pop(mirror)
                mirror.follow(parcel.moments, update.version, update.updated)

    def _deliver(self, give_up: bool) -> None:
        """A batch that fails stays for another try, unless that is of no use and we `give_up`."""
        unsent = [mirror for mirror in self._parcels if mirror not in self._answers]
        plans = [self._parcels[mirror].deliver(return_session=False) for mirror in unsent]
        answers = threads.together(self._connection, plans)
        for mirror in unsent:
            try:
                self._answers[mirror] = next(answers).reply.observe.update
            except Exception as error:
                if give_up and not may_pass(error):
                    del self._parcels[mirror]
                raise

    def _tick(self) -> bool:
        """Send what an unfinished pass left. An error recurs in the caller's own next flush."""
        with self.lock, contextlib.suppress(Error):
            if time.monotonic() - self._posted_at > _IDLE_SECONDS:
                self._deliver(give_up=False)
        return True
