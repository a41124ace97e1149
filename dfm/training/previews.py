"""Sample videos from the model as it trains.

samples/prompts.json            the prompts, as a list
samples/step_0000100/00.mp4     a clip for each prompt, from the same noise at every step; a png for a single frame
"""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from dfm import encoders, ranks
from dfm.diffusion.samplers import build_sampler
from dfm.encoders.video_file import write_video
from dfm.errors import UserError
from dfm.models.layout import Inputs
from dfm.ops.parallel import Parallel
from dfm.sampling.clips import encode_prompts
from dfm.sampling.denoise import Denoiser
from dfm.sampling.prompts import Prompt, Size
from dfm.training.origin import encoders_of, scheduler_of
from dfm.training.run_folder import RunFolder
from dfm.training.setup import Setup

SAMPLES, PROMPTS = "samples", "prompts.json"


class Previews:
    """Make one on every rank, before the model takes the GPU: the text encoder needs it for a moment."""

    def __init__(self, setup: Setup) -> None:
        self.settings, record = setup.config.samples, setup.record
        if record.origin.boundary:
            raise UserError("samples.prompts needs both experts, which train one at a time; remove it")
        if record.architecture.condition_channels:
            raise UserError("samples.prompts gives no first frame, which this model needs; remove it")
        if not setup.config.checkpoint.save:
            raise UserError("samples.prompts needs a run folder to write in; set checkpoint.save")
        self.folder, self.encoders = setup.config.checkpoint.save / SAMPLES, encoders_of(record)
        if self.folder.exists() and not RunFolder(self.folder.parent).exists:
            raise UserError(f"{self.folder} holds files that dfm did not write; name a new checkpoint.save")
        self.pack_tokens = setup.loader.pack_tokens
        asked = self.settings.model_dump(include=set(Size._fields), exclude_none=True)
        size = Size.of_grid(record.longest, self.encoders)._replace(**asked).check(self.encoders, "samples.{}")
        self.suffix = ".mp4" if size.frames > 1 else ".png"
        self.sampler = build_sampler(scheduler_of(record.origin, record.objective), self.settings.steps)
        prompts = [Prompt(prompt=text, seed=number) for number, text in enumerate(self.settings.prompts)]
        self.clips = encode_prompts(prompts, [size] * len(prompts), self.encoders, record.empty_caption_is_zeros)

    def begin(self, first_step: int) -> None:
        """Call on rank 0. Like its metrics, an interrupted run's samples since its last checkpoint are forgotten."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / PROMPTS).write_text(json.dumps(self.settings.prompts, indent=2))
        for folder in self.folder.glob("step_" + "[0-9]" * 7):
            if int(folder.name.removeprefix("step_")) >= first_step and (folder / PROMPTS).exists():
                shutil.rmtree(folder)

    def denoise(
        self, predict: Callable[[Inputs], Tensor], parallel: Parallel, data_rank: int, data_ranks: int
    ) -> list[Tensor]:
        """Call on every rank. Repeats give each data-parallel rank equally many clips, as sharded weights need."""
        count = len(self.clips)
        numbers = [(start + data_rank) % count for start in range(0, count, data_ranks)]
        denoiser = Denoiser(
            lambda inputs: predict(replace(inputs, memo=None)),  # engines expect every linear to run in every pass
            self.sampler,
            self.settings.guidance,
            ranks.device(),
            parallel,
            pack_tokens=self.pack_tokens,
        )
        own = dict(zip(numbers, denoiser([self.clips[number] for number in numbers]), strict=True))
        by_rank: list = [None] * ranks.world_size()
        dist.all_gather_object(by_rank, own if parallel.own_span(1).start == 0 else {})
        latents = {number: clip for share in by_rank for number, clip in share.items()}
        return [latents[number] for number in range(count)]

    def write(self, step: int, latents: list[Tensor]) -> Iterator[tuple[Path, Tensor]]:
        """Call on rank 0. Gives each file with its pixels. The VAE shares the GPU, so it works in tiles."""
        vae, folder = encoders.load_vae(str(self.encoders.vae), ranks.device(), 0), self.folder / f"step_{step:07d}"
        folder.mkdir(exist_ok=True)
        shutil.copyfile(self.folder / PROMPTS, folder / PROMPTS)  # a resume may change the prompts
        for number, clip in enumerate(latents):
            file, pixels = folder / f"{number:02d}{self.suffix}", vae.decode(clip[None])[0].cpu()
            write_video(file, pixels, self.encoders.fps)
            yield file, pixels
