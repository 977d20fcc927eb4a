"""NumPy's .npz files."""

import io
from zipfile import ZipFile

from numpy.lib import format as npy

from bnserve.checkpoints.source import Source, as_numbers, require_numbers
from bnserve_kernels.arrays import Array, Shape

_MAX_HEADER_BYTES = 16384


class NpzSource(Source):
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self.keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]

    def shape(self, key: str) -> Shape:
        with self._archive.open(f"{key}.npy") as member:
            header = io.BytesIO(member.read(_MAX_HEADER_BYTES))
        is_first_version = npy.read_magic(header) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(header)
        require_numbers(key, dtype)
        return shape

    def read(self, key: str) -> Array:
        with self._archive.open(f"{key}.npy") as member:
            return as_numbers(npy.read_array(member, allow_pickle=False))
