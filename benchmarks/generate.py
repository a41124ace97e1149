"""Guided denoising beside `WanPipeline`, in bf16 on the same random weights: python -m benchmarks.generate [--help]

Neither side encodes text or decodes pixels. The pipeline takes one size a call, so it batches the clips of each size.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.stock import cast_to_bf16
from benchmarks.workloads import TEXT_TOKENS, WORKLOADS, Workload
from dfm import ranks
from dfm.diffusion.samplers import build_sampler, build_scheduler
from dfm.diffusion.schedulers import DEFAULT_SCHEDULERS
from dfm.models.build import build_model
from dfm.models.wan.architecture import TEXT_TOKENS as PADDED_TEXT
from dfm.ops.fusion import select_ops, should_fuse
from dfm.pack import Sample
from dfm.sampling.clips import Clip, release_memory
from dfm.sampling.denoise import Denoiser

GUIDANCE = 5.0
SCHEDULER = DEFAULT_SCHEDULERS["flow"]

type Contender = Callable[[], list[Tensor]]


def _stock(transformer: Any, clips: list[Clip], steps: int) -> Contender:
    from diffusers import WanPipeline

    pipeline = WanPipeline(None, None, None, build_scheduler(SCHEDULER), transformer)
    pipeline.set_progress_bar_config(disable=True)

    def padded(texts: list[Tensor]) -> Tensor:
        return torch.stack([pad(text, (0, 0, 0, PADDED_TEXT - len(text))) for text in texts]).to(transformer.device)

    def denoise(batch: list[Clip]) -> Tensor:
        return pipeline(
            prompt_embeds=padded([clip.sample.text for clip in batch]),
            negative_prompt_embeds=padded([clip.negative for clip in batch]),
            latents=torch.stack([clip.sample.latents for clip in batch]),
            num_inference_steps=steps,
            guidance_scale=GUIDANCE,
            output_type="latent",
        ).frames.cpu()

    batches = [list(batch) for _, batch in groupby(clips, lambda clip: clip.sample.latents.shape)]
    return lambda: [latents for batch in batches for latents in denoise(batch)]


def _contenders(workload: Workload, steps: int) -> dict[str, Contender]:
    architecture, device = workload.architecture, ranks.device()
    torch.manual_seed(0)
    with device:
        transformer = architecture.stock_model()
    cast_to_bf16(transformer)
    state = {name: weight.bfloat16() for name, weight in transformer.state_dict().items()}
    ops = select_ops(device, should_fuse(None, device, repays_on_cpu=True))
    model = build_model(architecture, ops=ops, dtype=torch.bfloat16)
    model.load_state_dict(state, assign=True)

    def text() -> Tensor:
        return torch.randn(TEXT_TOKENS, architecture.text_width, dtype=torch.bfloat16)

    shapes = [(architecture.latent_channels, *shape) for shape in sorted(workload.shapes)]
    clips = [Clip(Sample("", torch.randn(shape), text()), text()) for shape in shapes]
    denoiser = Denoiser(model, build_sampler(SCHEDULER, steps), GUIDANCE, device)
    return {"dfm": lambda: denoiser(clips), "stock": _stock(transformer, clips, steps)}


def measure(workload: Workload, steps: int, repeats: int) -> dict[str, float]:
    """The two take turns. Both end by copying their latents to the host, which waits for a GPU."""
    contenders = _contenders(workload, steps)
    ours, theirs = (torch.cat([clip.flatten() for clip in run()]) for run in contenders.values())  # also the warm-up
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - started) / steps)
    dfm_s, stock_s = map(statistics.median, times.values())
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    return {"dfm_step_s": dfm_s, "stock_step_s": stock_s, "speedup": stock_s / dfm_s, "relative_difference": difference}


def main(workloads: Sequence[str] = ("clip", "mixed"), steps: int = 4, repeats: int = 3) -> dict[str, Any]:
    device = ranks.device()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    results: dict[str, Any] = {"device": hardware, "steps": steps}
    for name in workloads:
        results[name] = measure(WORKLOADS[device.type][name], steps, repeats)
        release_memory()
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS[ranks.device().type]))
    parser.add_argument("--steps", type=int, help="denoising steps in a run")
    parser.add_argument("--repeats", type=int, help="timed runs, of which the median counts")
    parser.add_argument("--json", type=Path, default=None, help="also write the results here")
    options = vars(parser.parse_args())
    file = options.pop("json")
    print(report := json.dumps(main(**options), indent=2))
    if file:
        file.write_text(report)
