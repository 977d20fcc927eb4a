"""Shift the wall clock of a Python that has this folder on its path, by the seconds in a file."""

import mmap
import os
import time

_file = os.open(os.environ["CLOCK_OFFSET_FILE"], os.O_RDWR)
_offset, _true_time_ns = memoryview(mmap.mmap(_file, 8)).cast("q"), time.time_ns

time.time_ns = lambda: _true_time_ns() + _offset[0] * 10**9
time.time = lambda: time.time_ns() / 1e9
