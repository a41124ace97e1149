"""Activations that are cheaper to rebuild in the backward pass than to keep.

A linear saves its input. Where that input is one pointwise op away from a tensor that is saved anyway, as after a norm
or a GELU, we save the recipe instead. This works through autograd's hooks, so it serves any engine's linears.
"""

from collections.abc import Callable
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class _Recipe:
    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make = make

    @cached_property
    def result(self) -> Tensor:
        with torch.enable_grad():  # as in the forward pass, or compiled ops would compile a second time
            return self.make().detach()


_recipes: WeakKeyDictionary[torch.UntypedStorage, _Recipe] = WeakKeyDictionary()


def cheap(make: Callable[[], Tensor]) -> Tensor:
    """Return `make()`, a new tensor that `rebuilding` won't keep. What `make` reads must not change afterwards."""
    tensor = make()
    if torch.is_grad_enabled():
        _recipes[tensor.untyped_storage()] = _Recipe(make)
    return tensor


def _save(tensor: Tensor) -> Callable[[], Tensor]:
    recipe = _recipes.get(tensor.untyped_storage())
    if recipe is None:
        kept = tensor.detach()
        return lambda: kept
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: recipe.result.as_strided(*view)


def rebuilding() -> saved_tensors_hooks:
    return saved_tensors_hooks(_save, lambda load: load())
