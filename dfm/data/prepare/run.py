"""Rank 0 finds what is new, every rank encodes a share of it, and rank 0 assembles the dataset."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor

from dfm import ranks
from dfm.data.captions.folder import Captioned, scan
from dfm.data.manifest import EMPTY_CAPTION, MANIFEST, VAL_SHARE, Manifest, Skipped
from dfm.data.media.framing import Framing
from dfm.data.prepare import team
from dfm.data.prepare.decoding import Job, decode
from dfm.data.prepare.encoding import Encoders, encode
from dfm.data.prepare.options import choose_encoders, choose_framing
from dfm.data.shards import DatasetFolder, Recipe
from dfm.data.staging import STAGING, Stage
from dfm.errors import UserError
from dfm.seeds import derive_seed


@dataclass(frozen=True)
class Prepared:
    manifest: Manifest
    skipped: list[Skipped]
    encoded: int
    """Files encoded by this call."""
    reused: int
    """Files that an earlier call had encoded."""
    removed: int
    """Files that an earlier call had encoded, and that are now gone or skipped."""


def prepare(
    source: str | Path,
    out: str | Path,
    *,
    model: str | Path | None = None,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
    height: int | None = None,
    width: int | None = None,
    max_area: int | None = None,
    frames: int = 81,
    fps: float | None = None,
    cut: bool = False,
    val_share: float | None = None,
    progress: bool = False,
) -> Prepared:
    """Encode the captioned videos and images under `source` into the dataset `out`, or bring it up to date.

    The options are those of `dfm prepare`. Under `torchrun`, every rank must call this.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    if not source.is_dir():
        raise UserError(f"{source} is not a folder; give the folder that holds the videos or images")
    if val_share and not 0 <= val_share < 1:
        raise UserError(f"--val-share {val_share:g} is out of range; give a share from 0 to below 1")
    # The configs alone settle the options, so a mistake shows before any weights are downloaded.
    framing = choose_framing(
        choose_encoders(model, vae, text_encoder, False), height, width, max_area, frames, fps, cut
    )
    settings: dict = {"height": height, "width": width, "max_area": framing.max_area, "frames": frames, "cut": cut}

    def open_dataset() -> DatasetFolder:
        spec = choose_encoders(model, vae, text_encoder, True).model_copy(update={"fps": framing.fps})
        return DatasetFolder(out, Recipe(spec, settings, str(source.resolve())))

    with team.joined(), ExitStack() as held:
        work = _Work(source, team.from_first(open_dataset), framing)
        jobs = team.from_first(lambda: work.plan(held))
        failures = team.from_each(lambda: work.encode(jobs[ranks.rank() :: ranks.world_size()], progress))
        return team.from_first(lambda: work.finish([item for share in failures for item in share], val_share))


@dataclass
class _Work:
    root: Path
    dataset: DatasetFolder
    framing: Framing

    @cached_property
    def encoders(self) -> Encoders:
        return Encoders(self.dataset.recipe.encoders, ranks.device())

    def plan(self, held: ExitStack) -> list[Job]:
        """The files that are not yet in the dataset as they are now. `held` keeps the dataset locked."""
        files, self.skipped = scan(self.root, ignore=self.dataset.path)
        if not files and not self.skipped:
            raise UserError(f"{self.root} has no videos or images; put them there, each with a caption")
        self.wanted = []
        for file in files:
            try:
                self.wanted.append(Job(file.source, file.captions, _stamp(self.root, file)))
            except OSError as error:
                self.skipped.append(Skipped(file.source, f"cannot be read: {error.strerror}"))
        stored, previous = self.dataset.stored(), self.dataset.previous
        jobs = [job for job in self.wanted if (job.source, job.stamp) not in stored]
        self.reused, self.known = len(self.wanted) - len(jobs), {source for source, _ in stored}
        for item in self.skipped:  # a passing fault must not count as files that are gone
            if item.reason.startswith(("cannot be read", "cannot be listed")) and any(
                Path(source).is_relative_to(item.source) for source in self.known
            ):
                raise UserError(
                    f"{self.root / item.source} is in the dataset, and now {item.reason}; mend or remove it"
                )
        if previous and previous.source != self.dataset.recipe.source and not self.reused:
            raise UserError(
                f"{self.dataset.path} was made from {previous.source or 'other data'}, which this would replace; "
                "choose a new output folder"
            )
        held.enter_context(self.dataset.writing())
        return jobs

    def encode(self, jobs: list[Job], progress: bool) -> list[Skipped]:
        if not jobs:
            return []
        if not (self.dataset.path / STAGING).is_dir():
            raise UserError(
                f"rank {ranks.rank()} cannot see {self.dataset.path}; put it on storage that all nodes share"
            )
        encoders, console = self.encoders, Console(stderr=True)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        bar = Progress(*columns, console=console, disable=not progress or ranks.rank() > 0)
        task = bar.add_task("Encoding" if ranks.world_size() == 1 else "Encoding rank 0's share", total=len(jobs))
        with bar, Stage(self.dataset.path) as stage:
            return encode(decode(self.root, jobs, self.framing), encoders, stage, lambda: bar.advance(task))

    def finish(self, failures: list[Skipped], val_share: float | None) -> Prepared:
        if val_share is None:
            file = self.dataset.path / MANIFEST
            val_share = Manifest.parse(file.read_bytes(), self.dataset.path).val_share if file.exists() else VAL_SHARE
        stored, failed = self.dataset.stored(), {item.source for item in failures}
        kept = [job for job in self.wanted if job.source not in failed]
        samples = [clip for job in kept for clip in stored[job.source, job.stamp]]
        skipped = sorted(self.skipped + failures)
        if not samples:
            self.dataset.give_up(skipped)
        manifest = self.dataset.finish(samples, self._empty_text(), skipped, val_share)
        removed = len(self.known - {job.source for job in kept})
        return Prepared(manifest, skipped, len(kept) - self.reused, self.reused, removed)

    def _empty_text(self) -> Tensor:
        file = self.dataset.path / EMPTY_CAPTION
        return (
            safetensors.torch.load(file.read_bytes())["text"] if file.exists() else self.encoders.text.encode([""])[0]
        )


def _stamp(root: Path, file: Captioned) -> int:
    """Changes with the file or its captions. Its first bytes tell apart files that an archive gave one date."""
    path = root / file.source
    with path.open("rb") as content:
        status, head = path.stat(), hashlib.sha256(content.read(2**16)).hexdigest()
    captions = json.dumps(list(file.captions.items()))
    return derive_seed(status.st_size, status.st_mtime_ns, head, captions)
