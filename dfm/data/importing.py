"""Convert NVIDIA DFM's Wan shards and NeMo AutoModel's `.meta` caches into a dataset."""

import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dfm.config.encoders import MAX_TEXT_TOKENS, EncoderSpec
from dfm.data.manifest import VAL_SHARE, Manifest, Skipped
from dfm.data.pickles import load_plain
from dfm.data.shards import DatasetFolder, Recipe, write_dataset
from dfm.data.staging import EncodedSample
from dfm.encoders import describe, load_text_encoder
from dfm.errors import UserError
from dfm.grid import fills_patches

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
_WAN_WIDTHS = 16, 4096
_WAN_5B_CHANNELS = 48

type Reader = Callable[[], EncodedSample]


def import_dataset(
    source: Path,
    out: Path,
    *,
    model: str | None = None,
    val_share: float = VAL_SHARE,
    track: Callable[[list[Path]], Iterable[Path]] = iter,
) -> Manifest:
    """`model` is the pipeline whose encoders made the data, and `track` may show the progress through the files.

    Without `model`, no weights are needed: the encoders are Wan's if the sizes are, and the empty caption is zeros.
    """
    files = _find_files(source)
    encoders = describe(model) if model else None
    if encoders and encoders.condition_channels:
        raise UserError(f"{model} is an image-to-video model, and imported data has no images; use `dfm prepare`")
    skipped: list[Skipped] = []
    samples = _usable(source, track(files), encoders, skipped)
    first = next(samples, None)
    if first is None:
        example = f", starting with {skipped[0].source}: {skipped[0].reason}" if skipped else ""
        raise UserError(f"no sample in {source} is usable ({len(skipped)} skipped); fix them{example}")
    encoders = encoders or _assumed_encoders(first)
    DatasetFolder(out, Recipe(encoders))  # refuses a foreign folder before a text encoder loads
    like = first.texts[0]
    empty_text = load_text_encoder(model).encode([""])[0].to(like) if model else torch.zeros_like(like[:1])
    return write_dataset(
        out, chain([first], samples), encoders, empty_text=empty_text, skipped=skipped, val_share=val_share
    )


def _find_files(source: Path) -> list[Path]:
    if not source.is_dir():
        raise UserError(f"{source} is not a folder; name the one that holds the .tar shards or .meta files")
    files = [
        file
        for file in sorted(source.rglob("*"))
        if file.suffix.lower() in (".tar", ".meta")
        and not any(part.startswith(".") for part in file.relative_to(source).parts)
    ]
    if not files:
        raise UserError(f"{source} has no .tar shards or .meta files; for videos and images, use `dfm prepare`")
    return files


def _assumed_encoders(sample: EncodedSample) -> EncoderSpec:
    channels, text_width = _widths(sample)
    pipeline = WAN if (channels, text_width) == _WAN_WIDTHS else None
    return EncoderSpec(
        vae=pipeline,
        text_encoder=pipeline,
        latent_channels=channels,
        time_stride=4,
        space_stride=16 if channels == _WAN_5B_CHANNELS else 8,
        text_width=text_width,
    )


def _widths(sample: EncodedSample) -> tuple[int, int]:
    return len(sample.latents), sample.texts[0].shape[1]


def _usable(
    source: Path, files: Iterable[Path], encoders: EncoderSpec | None, skipped: list[Skipped]
) -> Iterator[EncodedSample]:
    """Without `encoders`, the first sample sets the widths for all."""
    widths = (encoders.latent_channels, encoders.text_width) if encoders else None
    for file in files:
        name = file.relative_to(source).as_posix()
        try:
            for origin, read in _readers(file, name):
                try:
                    sample = read()
                    widths = widths or _widths(sample)
                    if _widths(sample) != widths:
                        raise ValueError(f"its latent and text channels are {_widths(sample)}, and not {widths}")
                except ValueError as error:
                    skipped.append(Skipped(origin, str(error)))
                else:
                    yield replace(sample, fps=encoders.fps) if encoders else sample
        except (OSError, tarfile.TarError) as error:
            skipped.append(Skipped(name, f"it cannot be read to its end ({error})"))


def _readers(file: Path, name: str) -> Iterator[tuple[str, Reader]]:
    if file.suffix.lower() == ".meta":
        yield name, partial(_from_meta, name, file.read_bytes())
        return
    # By default, tarfile takes a damaged header for the end of the archive.
    with tarfile.TarFile(file, ignore_zeros=True) as archive:
        if archive.next() is None:
            raise tarfile.ReadError("it is not a tar archive, or an empty one")
        contents = ((member.name, archive.extractfile(member)) for member in archive if member.isfile())
        for key, group in groupby(contents, key=lambda item: re.sub(r"\.[^/]*$", "", item[0])):
            members = {path.removeprefix(key): content.read() for path, content in group if content}
            yield f"{name}/{key}", partial(_from_members, f"{name}/{key}", members)


def _from_members(origin: str, members: dict[str, bytes]) -> EncodedSample:
    if missing := [suffix for suffix in (".pth", ".pickle") if suffix not in members]:
        raise ValueError(f"it has no {missing[0]} member")
    fields = json.loads(members.get(".json", b"{}"))
    return _sample(origin, load_plain(members[".pth"]), load_plain(members[".pickle"]), fields)


def _from_meta(origin: str, content: bytes) -> EncodedSample:
    fields = load_plain(content)
    if not isinstance(fields, dict):
        raise ValueError("it does not hold video_latents and text_embeddings")
    return _sample(origin, fields.get("video_latents"), fields.get("text_embeddings"), fields)


def _sample(origin: str, latents: Any, text: Any, fields: Any) -> EncodedSample:
    latents, text = _checked(latents, "latents", "C T H W"), _checked(text, "text embeddings", "tokens D")
    if not fills_patches(latents.shape):
        raise ValueError(f"its latents {list(latents.shape)} have an odd height or width, which no model takes")
    # The model pads with zeros itself, so dropping those at the end changes nothing.
    text = text[: max(text.any(dim=1).nonzero().flatten().tolist(), default=0) + 1]
    if len(text) > MAX_TEXT_TOKENS:
        raise ValueError(f"its text has {len(text)} tokens, and a model reads {MAX_TEXT_TOKENS}")
    caption, video = _text_field(fields, "caption", "prompt"), _text_field(fields, "video_path")
    return EncodedSample(video or origin, latents, [caption], [text], details={"imported_from": origin})


def _text_field(fields: Any, *names: str) -> str:
    values = map(fields.get, names) if isinstance(fields, dict) else ()
    return next((value for value in values if isinstance(value, str)), "")


def _checked(value: Any, what: str, axes: str) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise ValueError(f"it has no floating-point tensor of {what}")
    rank = len(axes.split())
    tensor = value.detach().squeeze(0) if value.ndim == rank + 1 else value.detach()
    if tensor.ndim != rank or not 0 < tensor.nbytes <= tensor.untyped_storage().nbytes():
        raise ValueError(f"its {what} have shape {list(value.shape)}, where [{axes}] stored in full is needed")
    if not tensor.isfinite().all():
        raise ValueError(f"its {what} are not finite")
    return tensor
