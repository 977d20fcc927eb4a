"""A method called at intervals, whatever its object's user is doing."""

import threading
import weakref
from collections.abc import Callable


def tick(seconds: float, method: Callable[[], bool]) -> None:
    """Call `method` on a thread of its own, until it returns False or its object is gone."""
    gone = threading.Event()
    reference = weakref.WeakMethod(method, lambda _: gone.set())

    def loop() -> None:
        while not gone.wait(seconds) and (alive := reference()) and alive():
            del alive

    threading.Thread(target=loop, name="bnserve-flush", daemon=True).start()
