"""Reading batch normalization layers from checkpoints of any framework, and writing our own."""

from bnserve.checkpoints.keys import find_layers, layer_name
from bnserve.checkpoints.layers import Layer, read
from bnserve.checkpoints.safetensors_file import write
from bnserve.checkpoints.source import Limits

__all__ = ["Layer", "Limits", "find_layers", "layer_name", "read", "write"]
