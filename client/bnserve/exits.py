"""Running a function at the normal end of this process, and of each multiprocessing child."""

import atexit
import multiprocessing
import multiprocessing.util
import threading
from collections.abc import Callable


def at_exit(function: Callable[[], None]) -> None:
    """Run `function` once every other thread that the process waits for has ended."""
    atexit.register(function)
    _in_child(function)
    # A forked child starts with no finalizers.
    multiprocessing.util.register_after_fork(function, _in_child)


def _in_child(function: Callable[[], None]) -> None:
    """A forked child runs no `atexit` hook, and runs its finalizers before it joins its threads."""
    multiprocessing.util.Finalize(None, _start_last_thread, (function,), exitpriority=0)


def _start_last_thread(function: Callable[[], None]) -> None:
    if multiprocessing.parent_process():
        threading.Thread(target=_after_threads, args=(function,), name=__name__).start()


def _after_threads(function: Callable[[], None]) -> None:
    for thread in threading.enumerate():
        if not thread.daemon and thread.name != __name__:
            thread.join()
    function()
