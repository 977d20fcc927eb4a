"""The model that Triton's Python backend runs. It is copied into the model repository."""

import os
import sys
from typing import Any

# The backend starts Python isolated, and must find NumPy 1 ahead of any other.
sys.path.insert(0, os.environ["BENCH_SITE_PACKAGES"])

import numpy as np
import triton_python_backend_utils as utils


class TritonPythonModel:
    def initialize(self, _: object) -> None:
        gain, offset = map(float, os.environ["BENCH_AFFINE"].split())
        self.gain = np.full((1024, 1, 1), gain, np.float32)
        self.offset = np.full((1024, 1, 1), offset, np.float32)

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            x = utils.get_input_tensor_by_name(request, "x").as_numpy()
            y = x * self.gain[: x.shape[1]]
            y += self.offset[: x.shape[1]]
            responses.append(utils.InferenceResponse([utils.Tensor("y", y)]))
        return responses
