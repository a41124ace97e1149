"""`dfm generate` with the flags of NVIDIA's DFM:

python inference_wan.py --checkpoint_dir RUN --prompts "a cat" "a dog" --sizes 832*480 --frame_nums 81 33
"""

import argparse
import random
import sys
import time
from pathlib import Path

from dfm import ranks
from dfm.errors import UserError
from dfm.sampling.prompts import Prompt

TASKS = {"t2v-1.3B": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "t2v-14B": "Wan-AI/Wan2.1-T2V-14B-Diffusers"}


def size(text: str) -> dict[str, int]:
    width, height = map(int, text.split("*"))
    return {"width": width, "height": height}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--task", choices=TASKS, default="t2v-1.3B", help="the published model to use without --checkpoint_dir")
    add("--checkpoint_dir", help="a run folder, a Diffusers pipeline folder or a hub id")
    add("--checkpoint_step", type=int, help="default: the run's latest")
    add("--t5_checkpoint_dir", help="another place to find the text encoder")
    add("--vae_checkpoint_dir", help="another place to find the VAE")
    add("--prompts", nargs="+", required=True)
    add("--sizes", nargs="+", type=size, default=[{}], metavar="WIDTH*HEIGHT", help="one, or one for each prompt")
    add("--frame_nums", nargs="+", type=int, default=[None], help="one, or one for each prompt")
    add("--base_seed", type=int, default=0, help="-1 draws one")
    add("--sample_steps", type=int)
    add("--sample_shift", type=float)
    add("--sample_guide_scale", type=float, default=5.0)
    add("--save_file", type=Path, default=time.strftime("wan-%Y%m%d-%H%M%S.mp4"))
    add("--offload_model", nargs="?", help="not needed: each model always leaves the GPU once its work is done")
    add("--t5_cpu", action="store_true", help="keep the text encoder off the GPU")
    add("--tensor_parallel_size", type=int, default=1)
    add("--context_parallel_size", type=int)
    return parser.parse_args()


def for_each_prompt(flags: argparse.Namespace, name: str) -> list:
    values, count = getattr(flags, name), len(flags.prompts)
    if len(values) not in (1, count):
        raise UserError(f"--{name} has {len(values)} values for {count} prompts; give one, or one for each")
    return values * (count // len(values))


def main(flags: argparse.Namespace) -> None:
    rows = zip(flags.prompts, for_each_prompt(flags, "sizes"), for_each_prompt(flags, "frame_nums"), strict=True)
    prompts = [Prompt.parse({"prompt": text, "frames": frames, **sides}) for text, sides, frames in rows]
    seed = random.randrange(2**31) if flags.base_seed == -1 else flags.base_seed  # rank 0 draws all the noise

    from dfm.inference.generate import generate

    files = generate(
        flags.checkpoint_dir or TASKS[flags.task],
        prompts,
        flags.save_file if flags.save_file.suffix else flags.save_file.with_suffix(".mp4"),
        step=flags.checkpoint_step,
        text_encoder=flags.t5_checkpoint_dir,
        vae=flags.vae_checkpoint_dir,
        seed=seed,
        steps=flags.sample_steps,
        shift=flags.sample_shift,
        guidance=flags.sample_guide_scale,
        text_on_cpu=flags.t5_cpu,
        tensor_parallel=flags.tensor_parallel_size,
        context_parallel=flags.context_parallel_size,
    )
    if ranks.rank() == 0:
        print(*(f"{file} (seed {seed + number})" for number, file in enumerate(files)), sep="\n")


if __name__ == "__main__":
    try:
        main(parse())
    except UserError as error:
        sys.exit(f"error: {error}")
