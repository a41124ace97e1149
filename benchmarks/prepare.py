"""`prepare` with the built-in encoders, on a real 720p clip: `python -m benchmarks.prepare`.

Prints JSON: the speed beside a plain loop, and how time and peak memory grow with the files and with their length.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import av
import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

from dfm.data.prepare import prepare
from dfm.encoders import load_text_encoder, load_vae
from tests.support.clips import real_clip

HEIGHT, WIDTH, FRAMES, FPS = 480, 832, 81, 16


def plain_loop(source: Path, out: Path) -> None:
    """Decode each whole file, then resize and encode the frames that are kept."""
    vae, text_encoder = load_vae("builtin"), load_text_encoder("builtin")
    out.mkdir()
    for path in sorted(source.glob("*.mp4")):
        with av.open(path) as container:
            rate = float(container.streams.video[0].average_rate)
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        kept = torch.from_numpy(np.stack([frames[int(tick * rate / FPS)] for tick in range(FRAMES)]))
        resized = F.interpolate(kept.permute(0, 3, 1, 2), (HEIGHT, WIDTH), mode="bicubic", antialias=True)
        latents = vae.encode(resized.transpose(0, 1)[None] / 127.5 - 1)[0]
        text = text_encoder.encode([path.with_suffix(".txt").read_text()])[0]
        safetensors.torch.save_file({"latents": latents.contiguous(), "text": text}, out / f"{path.stem}.safetensors")


def make_source(folder: Path, files: int, repeats: int = 1) -> Path:
    """Copies of the clip, each playing it `repeats` times over."""
    folder.mkdir()
    with av.open(folder / "0.mp4", "w") as output:
        for repeat in range(repeats):
            with av.open(real_clip()) as clip:
                video = clip.streams.video[0]
                stream = output.streams.video[0] if repeat else output.add_stream_from_template(video)
                for packet in clip.demux(video):
                    if packet.size:
                        packet.pts, packet.dts = (stamp + repeat * video.duration for stamp in (packet.pts, packet.dts))
                        packet.stream = stream
                        output.mux(packet)
    for number in range(files):
        (folder / f"{number}.txt").write_text(f"a rabbit, take {number}")
        if number:
            shutil.copy(folder / "0.mp4", folder / f"{number}.mp4")
    return folder


def _run(function: Callable, source: Path) -> dict[str, float]:
    import_module("megatron.energon")  # imports are left out of every timing
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        function(source, Path(folder) / "out")
        seconds = time.perf_counter() - start
    return {"seconds": round(seconds, 2), "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}


def measure(function: Callable, source: Path) -> dict[str, float]:
    """In a new process, so that the peak memory is this run's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, function, source).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=8)
    files = parser.parse_args().files
    ours = partial(prepare, model="builtin", height=HEIGHT, width=WIDTH)
    with tempfile.TemporaryDirectory() as name:
        base = make_source(Path(name) / "base", files)
        many = make_source(Path(name) / "many", 10 * files)
        long = make_source(Path(name) / "long", files, repeats=10)
        results = {
            "plain loop": measure(plain_loop, base),
            "prepare": measure(ours, base),
            "10x the files": measure(ours, many),
            "10x as long": measure(ours, long),
            "10x as long, with --cut": measure(partial(ours, cut=True), long),
        }
    speedup = results["plain loop"]["seconds"] / results["prepare"]["seconds"]
    print(json.dumps({"files": files, "speedup": round(speedup, 2), **results}, indent=2))


if __name__ == "__main__":
    main()
