"""PyTorch's and Lightning's checkpoints, read with `weights_only` so that no code runs."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from zipfile import ZIP_STORED, ZipFile

import torch

from bnserve.checkpoints.mappings import MappingSource
from bnserve.checkpoints.source import Limits, Source


def read(path: Path, archive: ZipFile | None, limits: Limits) -> Source:
    """Open a checkpoint. Files from before PyTorch 1.6 are no `archive`, and are read whole."""
    members = archive.infolist() if archive else []
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise ValueError("it is TorchScript: pass torch.jit.load(path).state_dict() instead")
    tensors = [member for member in members if "/data/" in member.filename]
    # Mapped tensors take no memory until they are used.
    is_mapped = bool(tensors) and all(member.compress_type == ZIP_STORED for member in tensors)
    nbytes = sum(member.file_size for member in members) if archive else path.stat().st_size
    limits.check_bytes(str(path), nbytes - is_mapped * sum(each.file_size for each in tensors))
    try:
        loaded = torch.load(path, "cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"it holds {culprit[1] if culprit else 'something'} besides tensors, and unpickling "
            "that could run code. If you trust the file, load it yourself and pass its state_dict"
        ) from None
    if not isinstance(loaded, Mapping):
        raise ValueError(f"it holds a {type(loaded).__name__}, not a state_dict")
    return MappingSource(loaded)
