"""Inference with the running statistics of a published ResNet-18.

Needs `pip install huggingface_hub`, and downloads 47 MB.
"""

import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import bnserve
import bnserve_server

checkpoint = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")

with (
    tempfile.TemporaryDirectory() as folder,
    bnserve_server.serve(store=Path(folder, "store.sqlite")) as server,
    bnserve.connect(server.address) as client,
):
    loaded = client.model("resnet18").load(checkpoint, convention="torch")
    print(f"loaded {len(loaded.layers)} layers, with epsilon {loaded.epsilon}")

    bn = client.session("resnet18", "layer1.0.bn1")
    state = bn.state()
    # Activations like those that the layer was trained on come out centred on its bias.
    noise = np.random.default_rng(0).normal(size=(4, 8, 64, 56, 56))
    batches = state.mean[:, None, None] + noise * np.sqrt(state.variance)[:, None, None]
    for result in bn.stream(batches.astype(np.float32)):
        gap = np.abs(result.y.mean((0, 2, 3)) - state.bias).max()
        print(f"normalized {result.y.shape}: channel means are within {gap:.3f} of the bias")
