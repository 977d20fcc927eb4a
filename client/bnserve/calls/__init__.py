"""Every call, written once as a plan with no I/O, for the blocking and the async client to run.

A plan is a generator that yields each `Call` and is sent its `Answer`. blocking.py and aio.py make
methods of plans, which is why their first argument is named `self`.

Everywhere, `axes` are the kept axes; `mask` broadcasts against x and is True where an element
counts; `out` receives y or dx, and may be an input; and a write that repeats an earlier one's
`request_id` changes nothing.
"""
