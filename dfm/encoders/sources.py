"""Find a component's files, given a hub id or folder that holds either the component or a pipeline with it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dfm.config.encoders import BUILTIN
from dfm.errors import UserError

MODEL_INDEX = "model_index.json"
NOTES = "dfm.json"
"""What an export says beyond Diffusers' own files."""
_SMALL_FILES = ("*.json", "*spiece.model")
# In the loaders' order of preference. Variants, such as model.fp16.safetensors, do not match.
_WEIGHTS = (
    (
        "model.safetensors",
        "model-*.safetensors",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model-*.safetensors",
    ),
    ("pytorch_model.bin", "pytorch_model-*.bin", "diffusion_pytorch_model.bin"),
)


def canonical(source: str | Path) -> str:
    """The source in a form that holds from any working directory."""
    folder = Path(source).expanduser()
    return str(folder.resolve()) if source != BUILTIN and folder.is_dir() else str(source)


def fetch(source: str, patterns: Sequence[str] = _SMALL_FILES) -> Path:
    """The source's folder. From the hub, only the files that match are downloaded."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or source.count("/") > 1 or source.startswith((".", "/", "~")):
        raise UserError(f"{source} is not a folder; give a Diffusers folder, a hub id or `{BUILTIN}`")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{source} is not a folder, and could not be had from the Hugging Face hub ({type(error).__name__}); "
            "check the name, the network and `hf auth login`"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} ({error}); give a complete Diffusers or Transformers folder") from None


@dataclass(frozen=True)
class Component:
    source: str
    subfolder: str
    folder: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, source: str | Path, name: str) -> Self:
        """`name` is the component's folder within a pipeline. No weights are downloaded yet."""
        root = fetch(str(source))
        subfolder = f"{name}/" if (root / name).is_dir() or (root / MODEL_INDEX).exists() else ""
        return cls(str(source), subfolder, root / subfolder, read_json(root / subfolder / "config.json"))

    @property
    def kind(self) -> str:
        """Diffusers' name for the class, or Transformers' for the model type."""
        return self.config.get("_class_name") or self.config.get("model_type", "unknown")

    def weights(self) -> list[Path]:
        for patterns in _WEIGHTS:
            fetch(self.source, [self.subfolder + pattern for pattern in patterns])
            if files := sorted(file for pattern in patterns for file in self.folder.glob(pattern)):
                return files
        raise UserError(f"{self.folder} has no weights; download or copy it again")

    def load(self, model_class: Any, **options: Any) -> Any:
        self.weights()
        return model_class.from_pretrained(self.folder, **options).eval().requires_grad_(False)
