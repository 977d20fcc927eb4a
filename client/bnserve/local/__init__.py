"""`Session.local`: the kernels run in the caller's process, and only statistics travel.

handle     the copy of the session, and what the server has yet to acknowledge
tensors    forward, backward and observe, as plans
upkeep     opening, flushing, writing and closing, as plans
parcel     moments on their way to the server, exactly once
ticker     the thread that flushes while the caller is busy or idle
"""
