"""Keyed randomness: a draw depends on what it is for, never on what was drawn before or on which rank draws it."""

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def derive_seed(*key: int | str) -> int:
    """A 64-bit seed for a key such as `(seed, "noise", step, place)`."""
    return int.from_bytes(hashlib.blake2b(repr(tuple(map(str, key))).encode(), digest_size=8).digest())


def generator(*key: int | str) -> "torch.Generator":
    """A CPU generator for the key, so that every kind of device trains on the same draws."""
    import torch

    return torch.Generator().manual_seed(derive_seed(*key))
