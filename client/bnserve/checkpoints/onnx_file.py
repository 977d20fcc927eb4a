"""ONNX models, whose BatchNormalization nodes give each layer's tensors, epsilon and decay."""

from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
import onnx

from bnserve.checkpoints.keys import Keys, parse
from bnserve.checkpoints.source import Limits, Source, StoredLayer, under_prefix
from bnserve_kernels.arrays import Array, Shape
from bnserve_kernels.conventions import CONVENTIONS, Choices

_INPUTS = "scale", "bias", "mean", "variance"
"""A node's inputs after x."""


class OnnxSource(Source):
    def __init__(self, path: Path, limits: Limits) -> None:
        limits.check_bytes(str(path), path.stat().st_size)
        graphs = list(_graphs(onnx.load(path, "protobuf", load_external_data=False).graph))
        self._folder = path.parent
        self._nodes = [node for graph in graphs for node in graph.node]
        self._tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.keys = list(self._tensors)
        for node in self._nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._tensors[node.output[0]] = node.attribute[0].t
            # Exporters store equal tensors once, and pass them on under their other names.
            elif node.op_type in ("Identity", "Cast") and node.input[0] in self._tensors:
                self._tensors[node.output[0]] = self._tensors[node.input[0]]

    def shape(self, key: str) -> Shape:
        if key not in self._tensors:
            raise ValueError(f"{key!r} is computed or fed as the model runs, and is not stored")
        return tuple(self._tensors[key].dims)

    def read(self, key: str) -> Array:
        return onnx.numpy_helper.to_array(self._tensors[key], str(self._folder))

    def layers(self, prefix: str) -> dict[str, StoredLayer]:
        layers: dict[str, StoredLayer] = {}
        seen = set()
        for node in self._nodes:
            if node.op_type != "BatchNormalization":
                continue
            keys, settings = dict(zip(_INPUTS, node.input[1:], strict=True)), _settings(node)
            settings["axes"] = tuple(range(1, 1 + len(self.shape(keys["mean"]))))
            # A layer that the net calls twice has two nodes.
            if (identity := (*keys.values(), *settings.values())) not in seen:
                seen.add(identity)
                layers[_name(node, keys, layers)] = StoredLayer(keys, settings, "onnx")
        if not layers:
            raise ValueError(
                "it has no BatchNormalization node. Exporters fold those into convolutions, "
                "unless they are told not to optimize"
            )
        return under_prefix(layers, prefix)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph, and then the branches and loop bodies within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _settings(node: onnx.NodeProto) -> Choices:
    """Return epsilon and decay as they were written, before float32 made 0.9 into 0.89999998."""
    given = {each.name: float(str(np.float32(each.f))) for each in node.attribute}
    default = CONVENTIONS["onnx"]
    return {
        "epsilon": given.get("epsilon", default.epsilon),
        "decay": given.get("momentum", default.decay),
    }


def _name(node: onnx.NodeProto, keys: Keys, taken: Container[str]) -> str:
    """Name a layer as the framework that exported it did, or else after its node or its output."""
    parsed = ((field, parse(keys[field])) for field in reversed(_INPUTS))
    names = [key[0] for field, key in parsed if key and key[1] == field]
    for name in *names, node.name, node.output[0]:
        if name and name not in taken:
            return name
    raise ValueError(f"two layers are named {node.output[0]!r}")
