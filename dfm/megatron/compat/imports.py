"""Import Bridge's training loop without its language models, and without the packages that only they use."""

import ast
import builtins
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

DEFERRED_PACKAGES = (
    "megatron.training",
    "megatron.bridge",
    "megatron.bridge.models",
    "megatron.bridge.models.conversion",
    "megatron.bridge.models.megatron_mimo",
    "megatron.bridge.data.megatron_mimo",
)

UNGUARDED_IMPORTS = {
    "megatron.bridge.peft.lora_layers": "transformer_engine",
    "megatron.bridge.training.checkpointing": "modelopt",
    "megatron.bridge.training.eval": "modelopt",
    "megatron.bridge.training.train": "modelopt",
    "megatron.bridge.data.datasets.gpt_sft": "datasets",
    "megatron.bridge.data.sources.hf": "datasets",
}


def defer_model_zoo() -> None:
    """These packages' `__init__` files import every model that Bridge has, which takes Transformer Engine, another
    transformers and many seconds. Their names still resolve, each when it is first used."""
    for name in DEFERRED_PACKAGES:
        if name not in sys.modules:
            parent, _, child = name.rpartition(".")
            sys.modules[name] = package = _deferred(name)
            setattr(sys.modules[parent], child, package)


def _deferred(name: str) -> ModuleType:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin
    origins = {
        alias.asname or alias.name: ("." * statement.level + (statement.module or ""), alias.name)
        for statement in ast.walk(ast.parse(Path(spec.origin).read_bytes()))
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }

    def resolve(attribute: str) -> Any:
        if attribute not in origins:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        origin, member = origins[attribute]
        return getattr(importlib.import_module(origin, name), member)

    package = importlib.util.module_from_spec(spec)
    vars(package)["__getattr__"] = resolve
    return package


class _Absent(type):
    """A package that is not installed. Its members can be subclassed, and calling one returns None."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(name, (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> None:
        return None


@contextmanager
def optional_packages() -> Iterator[None]:
    """A few of Bridge's modules import optional packages unconditionally. Only those modules get a stand-in, so that
    Megatron-Core, and everyone else, still sees what is really installed."""
    missing = {importer: name for importer, name in UNGUARDED_IMPORTS.items() if not importlib.util.find_spec(name)}
    real_import = builtins.__import__

    def guarded_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if globals and missing.get(globals.get("__name__")) == name.partition(".")[0]:
            return _Absent(name, (), {})
        return real_import(name, globals, locals, fromlist, level)

    with patch.object(builtins, "__import__", guarded_import):
        yield


def import_training_loop() -> None:
    importlib.import_module("megatron.bridge.training.pretrain")
    importlib.import_module(
        "megatron.core.models.mimo.model.base"
    )  # imported, with a warning, by the optimizer's set-up


def megatron_modules() -> list[ModuleType]:
    """Those imported so far. Energon shares the namespace, and needs no patch."""
    prefixes = ("megatron.core", "megatron.bridge", "megatron.training")
    return [module for name, module in sys.modules.copy().items() if name.startswith(prefixes)]
