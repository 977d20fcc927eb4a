"""The CPU back end. Importing a module compiles its kernels, or loads them from the cache.

device, fastpath   the `Device` protocol on NumPy arrays, and the fast path for the usual call
launch, workers    the compiled call that runs a job, and the threads that share its tiles
tiling             how a tensor is cut into tiles
reduce, affine     the two passes over a tile
pooling            moments accumulated in the caller's process; it loads none of the above
layer, tracking    a framework's layer as one compiled call, and its running statistics
jit/               all that leans on Numba's internals
"""
