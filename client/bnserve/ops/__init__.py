"""Other systems' operators, with their own arguments, checks and outputs, run on a server."""

from bnserve.ops import caffe2, nd4j, singa, tensorflow

__all__ = ["caffe2", "nd4j", "singa", "tensorflow"]
