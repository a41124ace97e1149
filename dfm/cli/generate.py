from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def command(
    model: Annotated[str, Argument(help="A run folder, a Diffusers pipeline folder or a hub id.")],
    out: Annotated[Path, Option(help="An .mp4, .gif or .png file. Several prompts give numbered files beside it.")],
    prompt: Annotated[list[str] | None, Option(help="What to generate. Repeat it for several clips.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A prompt a line, or .jsonl with sizes, seeds and images.")] = None,
    height: Annotated[int | None, Option(help="Default: that of a run's longest sample, or else 480.")] = None,
    width: Annotated[int | None, Option(help="Default: likewise, or else 832.")] = None,
    frames: Annotated[int | None, Option(help="Default: likewise, or else 81; 1 for a .png.")] = None,
    steps: Annotated[int | None, Option(help="Denoising steps. Default: 50, or 35 for an EDM model.")] = None,
    sampler: Annotated[Literal["heun", "euler"] | None, Option(help="Default: the model's; Heun for EDM.")] = None,
    guidance: Annotated[float, Option(help="The guidance scale; 1 turns guidance off.")] = 5.0,
    shift: Annotated[float | None, Option(help="Replaces the scheduler's shift.")] = None,
    seed: Annotated[int, Option(help="The first prompt's; the others count up.")] = 0,
    negative_prompt: Annotated[str | None, Option(help="What to steer away from.")] = None,
    image: Annotated[Path | None, Option(help="The first frame, for a model that animates one.")] = None,
    lora: Annotated[str | None, Option(help="A LoRA's file, folder or hub id.")] = None,
    low_noise_lora: Annotated[str | None, Option(help="A LoRA for the second of two experts.")] = None,
    lora_scale: Annotated[float, Option(help="The LoRA's strength.")] = 1.0,
    step: Annotated[int | None, Option(help="A run's checkpoint. Default: the latest.")] = None,
    ema: Annotated[bool, Option("--ema", help="Use a run's moving average of the weights.")] = False,
    vae: Annotated[str | None, Option(help="Another place to find the model's VAE.")] = None,
    text_encoder: Annotated[str | None, Option(help="Another place to find its text encoder.")] = None,
    precision: Annotated[Literal["bf16", "fp32"] | None, Option(help="Default: bf16 on a GPU, else fp32.")] = None,
    compile: Annotated[bool | None, Option(help="Fuse the pointwise work. Default: where it pays.")] = None,
    tensor_parallel: Annotated[int, Option(help="Ranks that split the weights, under torchrun.")] = 1,
    context_parallel: Annotated[int | None, Option(help="Ranks that split the tokens. Default: the rest.")] = None,
    text_on_cpu: Annotated[bool, Option("--text-on-cpu", help="Keep the text encoder off the GPU.")] = False,
    tile_vae: Annotated[bool, Option("--tile-vae", help="Decode in tiles at any size, not only above 720p.")] = False,
) -> None:
    """Generate videos or images from prompts."""
    options = {name: value for name, value in locals().items() if name not in ("prompt", "prompt_file")}

    from dfm import ranks
    from dfm.sampling.prompts import Prompt, read_prompts

    prompts: list[str | Prompt] = [*(prompt or []), *(read_prompts(prompt_file) if prompt_file else [])]

    from dfm.inference.generate import generate

    files = generate(prompts=prompts, **options)
    if ranks.rank() == 0:
        print(*files, sep="\n")
