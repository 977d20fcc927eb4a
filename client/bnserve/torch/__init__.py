"""PyTorch batch normalization layers whose running statistics are sessions on a server.

conversion   convert, push and revert
layer        what a converted layer does differently from its own class
function     the autograd function
mirror       keeping a layer's buffers and settings equal to its session's
fields       what a layer holds, in a session's words
outbox       a forward pass's batches, sent together
rounds       sync groups and rounds from torch.distributed
team         torch's threads, for the kernels of local layers
"""

from bnserve.torch.conversion import convert, push, revert

__all__ = ["convert", "push", "revert"]
