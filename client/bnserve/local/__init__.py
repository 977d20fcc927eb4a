"""`Session.local`: the kernels run in the caller's process, and only statistics travel.

replica    the session's last state, and the batches that the server has yet to acknowledge
handle     opening, flushing, writing and closing, as plans
tensors    forward, backward and observe, as plans
"""
