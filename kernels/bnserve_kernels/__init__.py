"""Batch normalization on arrays, in this process, on the CPU or a CUDA GPU."""

from bnserve_kernels.batchnorm import backward, forward, gradient_sums, moments, moments_backward
from bnserve_kernels.errors import Error, InvalidArgument
from bnserve_kernels.machine import get_threads, set_threads
from bnserve_kernels.results import Gradients, GradientSums, Moments, Normalized

__all__ = [
    "Error",
    "GradientSums",
    "Gradients",
    "InvalidArgument",
    "Moments",
    "Normalized",
    "backward",
    "forward",
    "get_threads",
    "gradient_sums",
    "moments",
    "moments_backward",
    "set_threads",
]
