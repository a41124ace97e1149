"""Tell encoders apart without loading them. Datasets store these fingerprints, so the method must never change."""

import hashlib
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dfm.encoders.sources import Component
from dfm.errors import UserError

_ROWS = 16


def fingerprint(component: Component, prefix: str, min_dims: int, *constants: Tensor) -> str:
    """Hash the signs in the first rows of each weight whose name has the prefix, and the constants.

    Signs survive a change of precision or file format, while any training flips some of them.
    """
    signs = {}
    for file in component.weights():
        try:
            for name, rows in _first_rows(file, prefix):
                if rows.ndim >= min_dims:
                    signs[name] = np.packbits(rows.signbit().numpy()).tobytes()
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
            raise UserError(f"{file} is damaged, or holds more than weights; download or copy it again") from None
    if not signs:
        raise UserError(f"{component.folder} has no encoder weights; download or copy it again")
    digest = hashlib.sha256()
    for name in sorted(signs):
        digest.update(name.encode() + signs[name])
    for constant in constants:
        digest.update(constant.half().numpy().tobytes())
    return digest.hexdigest()[:16]


def _first_rows(file: Path, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as weights:
            names = weights.keys()
            yield from ((name, weights.get_slice(name)[:_ROWS]) for name in names if name.startswith(prefix))
    else:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        yield from ((name, tensor[:_ROWS]) for name, tensor in tensors.items() if name.startswith(prefix))
