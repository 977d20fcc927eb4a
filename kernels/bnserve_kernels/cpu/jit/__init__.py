"""All that leans on Numba's internals: the vocabulary in which the CPU kernels are written.

compile   the decorators that make machine code, and the cache that keeps it
memory    pointers, atomics and calls to C
simd      vectors, and their loads and stores in the four dtypes
ndarrays  reading NumPy's arrays
dlpack    reading a framework's tensors
"""
