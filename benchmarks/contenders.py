"""Each library's quickest public route to each operation, on the same values.

Conversions into a library's own tensors happen before the clock starts. Each gets its vectors in
the dtype that it computes in. Every call allocates its outputs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

import bnserve_kernels as kernels
from benchmarks.cells import Tensor
from bnserve_kernels.arrays import BFLOAT16, FLOAT64, Array, DType, Vector, as_array

EPSILON = 1e-5
OURS = "bnserve"


@dataclass
class Contender:
    call: Callable[[], Any]
    answer: Callable[[Any], Array]
    """y, dx or the variance, from what `call` returns."""


class Problem:
    """The inputs of all four operations."""

    def __init__(self, tensor: Tensor) -> None:
        self.x, self.dy = tensor.random(0), tensor.random(1)
        self.scale, self.bias = np.random.default_rng(2).uniform(0.5, 1.5, (2, tensor.shape[1]))
        moments = kernels.moments(self.x)
        self.mean, self.variance = moments.mean, moments.variance
        self.channels_last = tensor.layout != "NCHW"

    def vectors(self, dtype: Any = None) -> list[Vector]:
        """scale, bias, mean and variance: float32 beside any x but float64."""
        dtype = dtype or (np.float64 if self.x.dtype == FLOAT64 else np.float32)
        return [v.astype(dtype) for v in (self.scale, self.bias, self.mean, self.variance)]

    def as_nchw(self, array: Array) -> Array:
        """The same memory for a library that knows only NCHW: NHWC becomes (N·H·W, C, 1, 1)."""
        return (
            np.moveaxis(array, 1, -1).reshape(-1, array.shape[1], 1, 1)
            if self.channels_last
            else array
        )

    def from_nchw(self, array: Array) -> Array:
        if array.ndim == 1 or not self.channels_last:
            return array
        return np.moveaxis(array.reshape(np.moveaxis(self.x, 1, -1).shape), -1, 1)


def contenders(problem: Problem) -> dict[str, dict[str, Contender]]:
    """By library, then by operation. A library lacks what it does not support."""
    return {
        OURS: _bnserve(problem),
        "PyTorch": _aten(problem, to_torch(problem.x), to_torch(problem.dy), _from_torch),
        "oneDNN": _onednn(problem),
        "ONNX Runtime": _onnxruntime(problem),
    }


def threaded_copy(problem: Problem) -> Callable[[], object]:
    source = to_torch(problem.x)
    return functools.partial(torch.empty_like(source).copy_, source)


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_torch(tensor: torch.Tensor) -> Array:
    return as_array("result", tensor.to_dense())


def _bnserve(problem: Problem) -> dict[str, Contender]:
    x, dy, (scale, bias, mean, variance) = problem.x, problem.dy, problem.vectors(np.float64)
    forward, backward, moments = kernels.forward, kernels.backward, kernels.moments
    return {
        "training": Contender(lambda: forward(x, scale=scale, bias=bias), lambda r: r.y),
        "backward": Contender(lambda: backward(x, dy, mean, variance, scale=scale), lambda r: r.dx),
        "inference": Contender(
            lambda: forward(x, mean=mean, variance=variance, scale=scale, bias=bias), lambda r: r.y
        ),
        "moments": Contender(lambda: moments(x), lambda r: r.variance),
    }


def _aten(
    problem: Problem, x: torch.Tensor, dy: torch.Tensor, read: Callable[[torch.Tensor], Array]
) -> dict[str, Contender]:
    """The operators under `nn.BatchNorm2d`, without its Python or autograd."""
    scale, bias, mean, variance = map(torch.from_numpy, problem.vectors())
    forward, moments = torch.native_batch_norm, torch.batch_norm_update_stats
    backward, wanted = torch.ops.aten.native_batch_norm_backward.default, [True] * 3
    _, *saved = forward(x, scale, bias, None, None, True, 0.0, EPSILON)
    calls = {
        "training": lambda: forward(x, scale, bias, None, None, True, 0.0, EPSILON),
        "backward": lambda: backward(dy, x, scale, None, None, *saved, True, EPSILON, wanted),
        "inference": lambda: forward(x, scale, bias, mean, variance, False, 0.0, EPSILON),
    }
    found = {name: Contender(call, lambda r: read(r[0])) for name, call in calls.items()}
    if not x.is_mkldnn:
        found["moments"] = Contender(lambda: moments(x, None, None, 0.0), lambda r: read(r[1]))
    return found


def _onednn(problem: Problem) -> dict[str, Contender]:
    """The same operators on oneDNN's own tensors."""
    if not _has_onednn(problem.x.dtype):
        return {}
    x, dy = (to_torch(problem.as_nchw(a)).to_mkldnn() for a in (problem.x, problem.dy))
    return _aten(problem, x, dy, lambda result: problem.from_nchw(_from_torch(result)))


def _has_onednn(dtype: DType) -> bool:
    """Try a small tensor, since oneDNN takes seconds to refuse a large one."""
    try:
        x = to_torch(np.ones((2, 1, 1, 1), dtype)).to_mkldnn()
        torch.native_batch_norm(x, torch.ones(1), torch.ones(1), None, None, True, 0.0, EPSILON)
    except RuntimeError:  # float64, and the halves on a CPU without instructions for them
        return False
    return True


def _onnxruntime(problem: Problem) -> dict[str, Contender]:
    if problem.x.dtype == BFLOAT16:
        return {}
    feed = {"x": problem.as_nchw(problem.x)}
    kind = onnx.helper.np_dtype_to_tensor_dtype(problem.x.dtype)
    names = ["scale", "bias", "mean", "variance"]
    weights = list(map(onnx.numpy_helper.from_array, problem.vectors(problem.x.dtype), names))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = kernels.get_threads(), 3

    def contender(*outputs: str) -> Contender:
        node = onnx.helper.make_node(
            "BatchNormalization", ["x", *names], outputs, training_mode=int(len(outputs) > 1)
        )
        x, y = (onnx.helper.make_tensor_value_info(name, kind, feed["x"].shape) for name in "xy")
        model = onnx.helper.make_model_gen_version(
            onnx.helper.make_graph([node], "bn", [x], [y], weights),
            opset_imports=[onnx.helper.make_opsetid("", 15)],
        )
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return Contender(lambda: session.run(["y"], feed), lambda r: problem.from_nchw(r[0]))

    return {"training": contender("y", "new_mean", "new_variance"), "inference": contender("y")}
