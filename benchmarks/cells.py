"""The tensors that the kernel benchmark runs on, and the bytes that each operation must move."""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bnserve_kernels.arrays import FLOATS, Array, DType, Shape

OPERATIONS = ("training", "backward", "inference", "moments")
KIB, MIB = 1 << 10, 1 << 20

_IMAGES = [
    # ResNet-50
    (1, 64, 56, 56), (8, 256, 14, 14), (32, 512, 7, 7), (32, 128, 28, 28), (32, 64, 56, 56),
    # MobileNetV2
    (1, 96, 14, 14), (8, 144, 28, 28),
    # awkward
    (16, 3, 32, 32), (24, 17, 7, 7),
]  # fmt: skip
_MATRICES = [(64, 256), (512, 1024), (100003, 3), (5000, 17), (32, 4099)]
_BY_SIZE = [
    (4 * KIB, (8, 8, 8)), (4 * KIB, (64,)),
    (100 * MIB, (64, 56, 56)), (100 * MIB, (2048, 7, 7)), (100 * MIB, (1000,)),
]  # fmt: skip
"""(bytes, one sample's shape): the batch is as large as makes that size in each dtype."""


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    """Channels second, whatever the layout."""
    layout: str
    dtype: DType

    def __str__(self) -> str:
        return f"{self.layout} {self.dtype} {'x'.join(map(str, self.shape))}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def random(self, seed: int) -> Array:
        order = (0, 2, 3, 1) if self.layout == "NHWC" else range(len(self.shape))
        # Repeating a prime number of values is much quicker than drawing 100 MiB of them.
        values = np.random.default_rng(seed).normal(0.5, 2, 100_019).astype(self.dtype)
        return np.resize(values, [self.shape[axis] for axis in order]).transpose(np.argsort(order))

    def traffic(self, operation: str) -> int:
        """Bytes to and from memory, for a tensor far larger than the cache.

        The statistics must be complete before the output starts, so the inputs are read twice,
        except in NCHW, where each channel can be finished while it is in cache.
        """
        reads = 1 if self.layout == "NCHW" else 2
        passes = {"moments": 1, "inference": 2, "training": reads + 1, "backward": 2 * reads + 1}
        return passes[operation] * self.nbytes


def tensors(seed: int) -> Iterator[Tensor]:
    """Real, awkward and random shapes, in every layout and dtype."""
    drawn = _random_shapes(np.random.default_rng(seed))
    for dtype in FLOATS:
        sized = [(n // dtype.itemsize // math.prod(sample), *sample) for n, sample in _BY_SIZE]
        for shape in itertools.chain(sized, _IMAGES, _MATRICES, drawn):
            for layout in ("NCHW", "NHWC") if len(shape) == 4 else ("NC",):
                yield Tensor(shape, layout, dtype)


def _random_shapes(rng: np.random.Generator) -> list[Shape]:
    def draw(*most: int) -> Shape:
        return tuple(round(math.exp(rng.uniform(math.log(2), math.log(n)))) for n in most)

    candidates = (draw(64, 1024, 64, 64) if n % 3 else draw(65536, 4096) for n in itertools.count())
    return list(itertools.islice((s for s in candidates if 2048 <= math.prod(s) <= 1 << 22), 4))


def parser(description: str) -> argparse.ArgumentParser:
    """The options that choose cells."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "patterns", nargs="*", help="matched against 'backward NCHW float32 8x3x7x7'"
    )
    parser.add_argument("--seed", type=int, default=0, help="draws the random shapes")
    return parser
