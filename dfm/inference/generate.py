"""`dfm generate` as a function."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import Progress

from dfm import encoders, ranks
from dfm.config.encoders import TILE_ABOVE
from dfm.diffusion.samplers import build_sampler, is_guided
from dfm.diffusion.schedulers import Solver
from dfm.encoders.video_file import check_video_path, write_video
from dfm.errors import UserError
from dfm.grid import token_count
from dfm.inference.lora import WithLora, find_lora, find_loras, load_lora
from dfm.inference.network import Experts, Split
from dfm.inference.source import Model, open_model
from dfm.models.build import Weights, build_model
from dfm.ops.fusion import select_ops, should_fuse
from dfm.sampling.clips import encode_prompts, open_image, release_memory
from dfm.sampling.denoise import Denoiser
from dfm.sampling.prompts import Prompt, Size
from dfm.training.experts import EXPERTS
from dfm.training.faults import shared_failure

_WORTH_COMPILING = 2**29  # activations, over all blocks and steps


def generate(
    model: str | Path,
    prompts: str | Sequence[str | Prompt],
    out: str | Path,
    *,
    height: int | None = None,
    width: int | None = None,
    frames: int | None = None,
    steps: int | None = None,
    sampler: Solver | None = None,
    guidance: float = 5.0,
    shift: float | None = None,
    seed: int = 0,
    negative_prompt: str | None = None,
    image: str | Path | None = None,
    lora: str | Path | None = None,
    low_noise_lora: str | Path | None = None,
    lora_scale: float = 1.0,
    step: int | None = None,
    ema: bool = False,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
    precision: Literal["bf16", "fp32"] | None = None,
    compile: bool | None = None,
    tensor_parallel: int = 1,
    context_parallel: int | None = None,
    text_on_cpu: bool = False,
    tile_vae: bool = False,
) -> list[Path]:
    """Generate a clip for each prompt, and return the files. Under `torchrun`, call this on every rank; rank 0 writes.

    `model` is a run folder, a Diffusers pipeline folder or a hub id. One prompt goes to `out`, and several to numbered
    files beside it, with seeds that count up from `seed`. docs/generation.md describes the options.
    """
    _check_positive(steps=steps, shift=shift, tensor_parallel=tensor_parallel, context_parallel=context_parallel)
    if not 0 <= guidance < math.inf:
        raise UserError(f"--guidance is {guidance}; give 1 for no guidance, or more, such as 5")
    out, opened = Path(out).expanduser(), open_model(model, step, ema, vae, text_encoder)
    frames = 1 if frames is None and out.suffix.lower() == ".png" else frames
    shared = {"height": height, "width": width, "frames": frames, "negative_prompt": negative_prompt, "image": image}
    requests = _complete([prompts] if isinstance(prompts, str) else prompts, shared, seed)
    if not is_guided(guidance) and any(request.negative_prompt for request in requests):
        raise UserError(f"a negative prompt has no effect with --guidance {guidance:g}; raise that above 1")
    sizes = [_size(request, opened) for request in requests]
    files = _files(out, requests, sizes)
    architecture, device = opened.architecture, ranks.device()
    split = Split.of(ranks.world_size(), tensor_parallel, context_parallel, is_guided(guidance), architecture)
    sample = build_sampler(opened.scheduler, steps, shift, sampler)
    tokens = sum(token_count(size.latent_shape(opened.encoders)) for size in sizes)
    work = tokens * architecture.hidden_size * architecture.num_layers * sample.evaluations
    ops = select_ops(device, should_fuse(compile, device, repays_on_cpu=work >= _WORTH_COMPILING))
    in_bf16 = precision == "bf16" if precision else device.type == "cuda"
    weights = _weights(opened, lora, low_noise_lora, lora_scale)

    with ExitStack() as stack:
        if ranks.world_size() > 1:
            stack.enter_context(ranks.process_group())
            stack.enter_context(shared_failure())
        parallel, branches = split.groups()
        clips = encode_prompts(requests, sizes, opened.encoders, opened.empty_caption_is_zeros, text_on_cpu)
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        build = partial(build_model, architecture, parallel=parallel, ops=ops, dtype=dtype)
        experts = Experts(build, weights, opened.boundary, device, opened.sparse_attention)
        console = Console(stderr=True)
        bar = stack.enter_context(Progress(console=console, disable=ranks.rank() > 0 or not console.is_terminal))
        advance = partial(bar.advance, bar.add_task("denoising", total=1))
        latents = Denoiser(experts, sample, guidance, device, parallel, branches)(clips, advance)
    del experts  # the VAE has the GPU to itself
    release_memory()

    if ranks.rank() == 0:
        decoder = encoders.load_vae(str(opened.encoders.vae), device, 0 if tile_vae else TILE_ABOVE)
        for file, clip in zip(files, latents, strict=True):
            write_video(file, decoder.decode(clip[None])[0], opened.encoders.fps)
    return files


def _check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} is {value}; give a positive number")


def _complete(prompts: Sequence[str | Prompt], shared: dict[str, Any], seed: int) -> list[Prompt]:
    if not prompts:
        raise UserError("there is no prompt; give --prompt or --prompt-file")
    own = [{"prompt": it} if isinstance(it, str) else it.model_dump(exclude_none=True) for it in prompts]
    return [Prompt.parse(shared | {"seed": seed + number} | values, "--") for number, values in enumerate(own)]


def _size(request: Prompt, model: Model) -> Size:
    architecture, default = model.architecture, model.size
    if architecture.condition_channels and not request.image:
        raise UserError("this is an image-to-video model; give its first frame with --image")
    if request.image:
        if not (architecture.condition_channels or architecture.takes_first_frame):
            raise UserError("this model takes no image; leave out --image, or use an image-to-video model")
        picture = open_image(request.image)
        default = default.with_aspect(picture.height, picture.width, model.encoders)
    return request.size(default).check(model.encoders)


def _files(out: Path, requests: list[Prompt], sizes: list[Size]) -> list[Path]:
    """Refuse now what would otherwise fail once all the work is done."""
    check_video_path(out, max(size.frames for size in sizes))
    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write in {nearest}; give --out a folder of your own")
    files = [out] if len(sizes) == 1 else [out.with_stem(f"{out.stem}_{number:03d}") for number in range(len(sizes))]
    if {file.resolve() for file in files} & {request.image.resolve() for request in requests if request.image}:
        raise UserError(f"--out {out} would overwrite an input image; name another file")
    return files


def _weights(model: Model, lora: str | Path | None, low_noise: str | Path | None, scale: float) -> dict[str, Weights]:
    loras = find_loras(lora, model.experts) if lora else {}
    if low_noise:
        if not model.boundary or EXPERTS["low_noise"] in loras:
            raise UserError(
                "--low-noise-lora needs a model of two experts, and no other LoRA for the second; leave it out"
            )
        loras[EXPERTS["low_noise"]] = find_lora(low_noise)
    if scale != 1 and not loras:
        raise UserError("--lora-scale has no effect without --lora")
    layers = {component: load_lora(source, model.architecture) for component, source in loras.items()}
    return {component: WithLora(base(), layers.get(component, {}), scale) for component, base in model.experts.items()}
