"""All that leans on Numba's internals: the vocabulary in which the CPU kernels are written.

compile   the decorators that make machine code, and the cache that keeps it
pipeline  the passes of Numba and LLVM that they run
memory    pointers, atomics and calls to C
simd      vectors, and their loads and stores in the four dtypes
objects   handling Python's objects
ndarrays  reading and making NumPy's arrays
dlpack    reading a framework's tensors
"""
