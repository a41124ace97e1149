"""Read tensors and plain values from someone else's pickle, and run none of its code."""

import io
import pickle
from collections import OrderedDict
from typing import Any

import torch


class _Inert:
    """Stands for every class and function that a tensor does not need, such as NumPy's for a preview frame."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _load_storage(content: bytes) -> Any:
    """PyTorch's own function for this unpickles `content` without restriction."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


_TENSOR_PARTS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch.storage", "_load_from_bytes"): _load_storage,
    ("megatron.core.safe_globals", "safe_load_from_bytes"): _load_storage,  # written where Megatron was imported
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _TENSOR_PARTS.get((module, name), _Inert)


def _load_saved(content: bytes) -> Any:
    """What other packages have declared safe, as Megatron does for half of NumPy, is inert here like all the rest."""
    declared = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        others = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
        with torch.serialization.safe_globals([(_Inert, name) for name in others]):
            return _load_storage(content)
    finally:
        torch.serialization.add_safe_globals(declared)


def load_plain(content: bytes) -> Any:
    """What `pickle.dump` or `torch.save` wrote. Raises `ValueError` if it cannot be had safely."""
    try:
        if not content.startswith(b"PK"):
            return _Unpickler(io.BytesIO(content)).load()
        return _load_saved(content)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError("it is damaged, or needs its own code to load") from error
