"""Put a run's encoders into a pipeline folder."""

import shutil
from pathlib import Path
from typing import Any

from dfm.config.encoders import EncoderSpec
from dfm.encoders.sources import MODEL_INDEX, Component, read_json
from dfm.encoders.specs import require_unchanged
from dfm.encoders.text import CLASSES, find_text_encoder, load_tokenizer
from dfm.encoders.vae import find_vae


def save_components(spec: EncoderSpec, folder: Path) -> dict[str, list[str]]:
    """Write vae/, text_encoder/, tokenizer/ and any image encoder, and return their entries for model_index.json."""
    from dfm.encoders import components

    vae_source, text_source = require_unchanged(spec)
    entries = {}
    if vae := find_vae(vae_source):
        _copy(vae, folder / "vae")
        entries["vae"] = ["diffusers", vae.kind]
    else:
        entries["vae"] = _save(components.BuiltinVae(), folder / "vae")
    if text := find_text_encoder(text_source):
        _copy(text, folder / "text_encoder")
        entries["text_encoder"] = ["transformers", CLASSES[text.kind]]
        entries["tokenizer"] = _save(load_tokenizer(text), folder / "tokenizer")
    else:
        encoder = components.BuiltinTextEncoder(components.BuiltinTextConfig())
        entries["text_encoder"] = _save(encoder, folder / "text_encoder")
        entries["tokenizer"] = _save(components.BuiltinTokenizer(), folder / "tokenizer")
    if spec.image_width:
        clip = Component.find(vae_source, "image_encoder")
        pipeline = clip.folder.parent
        _copy(clip, folder / "image_encoder")
        shutil.copytree(pipeline / "image_processor", folder / "image_processor", dirs_exist_ok=True)
        entries |= {name: read_json(pipeline / MODEL_INDEX)[name] for name in ("image_encoder", "image_processor")}
    return entries


def _copy(component: Component, target: Path) -> None:
    """Copy the files as they are: loading a text encoder just to save it would take 11 GB of memory or more."""
    target.mkdir(parents=True, exist_ok=True)
    weights = component.weights()
    shard_lists = component.folder.glob(f"*{weights[0].suffix}.index.json")
    for file in (component.folder / "config.json", *weights, *shard_lists):
        shutil.copyfile(file, target / file.name)


def _save(component: Any, target: Path) -> list[str]:
    component.save_pretrained(target)
    module = type(component).__module__
    return ["transformers" if module.startswith("transformers.") else module, type(component).__name__]
