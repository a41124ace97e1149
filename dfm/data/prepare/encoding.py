"""Run decoded clips through the encoders in batches, and stage the results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from dfm.config.encoders import EncoderSpec
from dfm.data.manifest import Skipped
from dfm.data.media.clips import Clip
from dfm.data.prepare.decoding import End, Job
from dfm.data.staging import EncodedSample, Stage, Stored
from dfm.encoders import first_frame_condition, load_image_encoder, load_text_encoder, load_vae
from dfm.encoders.vae import to_pixels

BATCH_CLIPS = 32
BATCH_PIXELS = 2**23  # over all frames; a longer clip goes alone

type Decoded = tuple[Job, Clip | End]


class Encoders:
    def __init__(self, spec: EncoderSpec, device: torch.device) -> None:
        assert spec.vae and spec.text_encoder
        self.spec = spec
        self.vae = load_vae(spec.vae, device)
        self.text = load_text_encoder(spec.text_encoder, device)
        self.image = load_image_encoder(spec.vae, device) if spec.image_width else None

    def encode(self, clips: Sequence[tuple[Job, Clip]]) -> list[EncodedSample]:
        captions = list(dict.fromkeys(text for job, clip in clips for text in job.captions[clip.span]))
        texts = dict(zip(captions, self.text.encode(captions), strict=True))
        cut = set(filter(self.text.cuts, captions))
        alike = defaultdict(list)
        for place, (_, clip) in enumerate(clips):
            alike[clip.frames.shape].append(place)
        samples = {}
        for places in alike.values():
            tensors = self._encode_frames([clips[place][1] for place in places])
            for number, place in enumerate(places):
                job, clip = clips[place]
                own = job.captions[clip.span]
                samples[place] = EncodedSample(
                    source=job.source,
                    latents=tensors["latents"][number],
                    captions=own,
                    texts=[texts[caption] for caption in own],
                    fps=self.spec.fps,
                    condition=tensors["condition"][number] if "condition" in tensors else None,
                    image=tensors["image"][number] if "image" in tensors else None,
                    cut_captions=len(cut.intersection(own)),
                    details={"start_time": round(clip.start_time, 6)},
                )
        return [samples[place] for place in range(len(clips))]

    def _encode_frames(self, clips: Sequence[Clip]) -> dict[str, Tensor]:
        parts = [torch.from_numpy(clip.frames) for clip in clips]
        frames = torch.stack(parts) if len(parts) > 1 else parts[0][None]  # [B, F, H, W, 3]
        tensors = {"latents": self.vae.encode_frames(frames)}
        if self.spec.condition_channels:
            first = to_pixels(frames[:, :1])[:, :, 0]
            tensors["condition"] = first_frame_condition(self.vae, first, frames.shape[1])
        if self.image:
            from PIL import Image

            tensors["image"] = self.image.encode([Image.fromarray(clip.frames[0]) for clip in clips])
        return tensors


def encode(decoded: Iterable[Decoded], encoders: Encoders, stage: Stage, advance: Callable[[], None]) -> list[Skipped]:
    """Stage each file whole or not at all, and return those that failed. `advance` is called once a file."""
    skipped = []
    clips: list[Stored] = []  # of the file in hand
    for batch in _batches(decoded):
        samples = iter(encoders.encode([(job, item) for job, item in batch if isinstance(item, Clip)]))
        complete = []
        for job, item in batch:
            if isinstance(item, Clip):
                clips.append(stage.add(next(samples), len(clips), job.stamp))
                continue
            if item.failure:
                skipped.append(Skipped(job.source, item.failure))
            else:
                complete.append(clips)
            clips = []
            advance()
        stage.commit(complete)
    return skipped


def _batches(decoded: Iterable[Decoded]) -> Iterator[list[Decoded]]:
    batch: list[Decoded] = []
    sizes: list[int] = []
    for job, item in decoded:
        if isinstance(item, Clip):
            size = item.frames.size // 3
            if sizes and (len(sizes) == BATCH_CLIPS or sum(sizes) + size > BATCH_PIXELS):
                yield batch
                batch, sizes = [], []
            sizes.append(size)
        batch.append((job, item))
        if isinstance(item, End) and sum(sizes) >= BATCH_PIXELS:  # full, so don't wait for the next file's clip
            yield batch
            batch, sizes = [], []
    if batch:
        yield batch
