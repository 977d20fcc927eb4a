"""PyTorch batch normalization layers whose running statistics are sessions on a server.

conversion, reconcile   the public calls; making layers and sessions agree at the start
layer, forward          the converted class; which back end runs a call, and whether it counts
function                the autograd function, over these back ends:
  kernels                 our CPU and CUDA kernels, on torch's memory
  remote, synced          the server's kernels; ranks that normalize as one batch
  operators               torch's own operators, for tracing and for other devices
binding, net            keeping buffers and sessions in step: for one layer; for a whole net
buffers, fields         a layer's tensors, as the tracking code and as a session see them
exported                the batches of exported programs, which share the buffers
replica                 the sessions' copy in this process, which the client's queue flushes
internals               torch's private APIs
"""

from bnserve.torch.conversion import convert, pull, push, recalibrate, revert

__all__ = ["convert", "pull", "push", "recalibrate", "revert"]
