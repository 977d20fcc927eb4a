"""From a kernel's entry point to machine code, and the disk cache that keeps it."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda.typing.typeof import typeof

from bnserve_kernels import cache
from bnserve_kernels.cuda.arguments import HOPPER, SYMBOL, Entry, codes

Capability = tuple[int, int]


def ptx(entry: Entry, capability: Capability) -> str:
    signature, bounds = tuple(map(_numba_type, entry.groups)), (entry.threads, entry.blocks)
    source: str
    source, _ = cuda.compile_ptx(entry.function, signature, cc=capability, launch_bounds=bounds)
    (mangled,) = re.findall(r"\.entry (\w+)", source)
    if capability < HOPPER:  # Its kernels never overlap, and it lacks these instructions.
        source = re.sub(r"griddepcontrol\.\w+;", "", source)
    return source.replace(mangled, SYMBOL)


def assemble(source: str, capability: Capability) -> bytes:
    """Turn PTX into machine code. The driver refuses PTX from a toolkit newer than itself."""
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        text = source.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


class Cache:
    """Keeps machine code on disk. An unwritable or damaged folder costs only a compilation."""

    def __init__(self, capability: Capability) -> None:
        self._capability = capability
        toolchain = capability, metadata.version("numba-cuda"), nvjitlink.version()
        self._folder = cache.folder_for(Path(__file__).parents[1], *toolchain)

    def cubin(self, entry: Entry) -> bytes:
        path = self._folder / f"{entry.name}.cubin"
        with cache.lock_if_missing(path):
            if (cubin := cache.read(path)) is None:
                cubin = assemble(ptx(entry, self._capability), self._capability)
                cache.write(path, cubin)
        return cubin


def _numba_type(group: Any) -> Any:
    return typeof(group(*(np.dtype(code).type() for code in codes(group))))
