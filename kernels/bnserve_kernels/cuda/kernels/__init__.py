"""The code that runs on the GPU.

entries, schedule   the entry points, the strided copy, and what each block does in turn
walk, ring          which vectors a thread visits, and how they reach it
reduce, affine      the two passes
channels, records   the per-channel algebra between them, and how its numbers travel
"""
