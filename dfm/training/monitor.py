"""Where a run's numbers go, on rank 0: the run folder's logs, TensorBoard, wandb and the terminal."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor
from torch.nn.functional import avg_pool2d

from dfm.config.schema import Config
from dfm.encoders.video_file import write_video
from dfm.seeds import derive_seed
from dfm.training.run_folder import METRICS, VALIDATION, RunFolder

_PLAIN_LINE_EVERY_S = 10
_TENSORBOARD_SIDE = 256


class Monitor(ExitStack):
    def __init__(self, config: Config, folder: RunFolder | None, first_step: int) -> None:
        super().__init__()
        self.config, self.folder, self.first_step = config, folder, first_step
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.tensorboard: Any = None
        self.wandb: Any = None
        self.unreported_s = math.inf

    def __enter__(self) -> Self:
        logger, folder = self.config.logger, self.folder.path if self.folder else None
        if log_dir := logger.tensorboard_dir or (folder and folder / "tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = self.enter_context(SummaryWriter(str(log_dir), purge_step=self.first_step))
        if logger.wandb_project:
            self._start_wandb(folder)
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
        eta = TextColumn("ETA"), TimeRemainingColumn()
        hidden = not self.console.is_terminal
        self.progress = self.enter_context(
            Progress(*columns, *eta, console=self.console, disable=hidden, speed_estimate_period=3600)
        )
        self.task = self.progress.add_task("", total=self.config.train.train_iters, completed=self.first_step - 1)
        return self

    def _start_wandb(self, folder: Path | None) -> None:
        import wandb

        logger = self.config.logger
        # A resume continues its wandb run. A new run needs a new id: wandb never frees one, not even once deleted.
        identity = f"{self.folder.path.resolve()}{self.folder.record().birth}" if self.folder else None
        self.wandb = self.enter_context(
            wandb.init(
                project=logger.wandb_project,
                entity=logger.wandb_entity,
                name=logger.wandb_exp_name or (folder.name if folder else None),
                id=identity and f"{derive_seed(identity):x}",
                resume="allow" if identity else None,
                dir=folder,
                config=self.config.model_dump(mode="json"),
                settings=wandb.Settings(quiet=True),
            )
        )
        self.wandb.define_metric("*", step_metric="step")  # wandb's own step cannot go back, as a resume does

    def say(self, message: str) -> None:
        self.console.print(message)

    def step(self, line: dict[str, Any]) -> None:
        number, total = line["step"], self.config.train.train_iters
        self._log(METRICS, line, "train" if number % self.config.logger.log_interval == 0 else None)
        status = f"loss {line['loss']:.4f}  {line['step_time_s']:.2f} s/step  {line['model_tflops']:.3g} TFLOP/s"
        self.progress.update(self.task, completed=number, description=status)
        self.unreported_s += line["step_time_s"]
        if not self.console.is_terminal and (self.unreported_s >= _PLAIN_LINE_EVERY_S or number == total):
            remaining = self.progress.tasks[0].time_remaining
            self.say(f"step {number}/{total}  {status}" + (f"  ETA {remaining / 60:.1f} min" if remaining else ""))
            self.unreported_s = 0

    def validation(self, step: int, loss: float) -> None:
        self._log(VALIDATION, {"step": step, "loss": loss}, "validation")
        self.say(f"step {step}: validation loss {loss:.4f}")

    def samples(self, step: int, clips: Iterable[tuple[Path, Tensor]], fps: float) -> None:
        """Both loggers are handed encoded files, as they need moviepy to encode videos themselves."""
        for prompt, (file, pixels) in zip(self.config.samples.prompts, clips, strict=True):
            tag = f"samples/{file.stem}"
            if self.tensorboard:
                self.tensorboard.file_writer.add_summary(_animation(tag, pixels, fps), step)
            if self.wandb:
                import wandb

                media = partial(wandb.Video, format="mp4") if file.suffix == ".mp4" else wandb.Image
                self.wandb.log({tag: media(str(file), caption=prompt), "step": step})
        self.say(f"step {step}: samples are in {file.parent}")

    def _log(self, file: str, line: dict[str, Any], group: str | None) -> None:
        finite = {key: value for key, value in line.items() if math.isfinite(value)}
        if self.folder:
            self.folder.append(file, dict.fromkeys(line) | finite)  # JSON has null, and no NaN
        points = {f"{group}/{key}": value for key, value in finite.items() if group and key != "step"}
        if self.tensorboard:
            for tag, value in points.items():
                self.tensorboard.add_scalar(tag, value, line["step"])
        if self.wandb and points:
            self.wandb.log(points | {"step": line["step"]})


def _animation(tag: str, pixels: Tensor, fps: float) -> Any:
    """A TensorBoard image that is a GIF. Those are bulky, so it is a small one."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    small = avg_pool2d(pixels, max(1, min(pixels.shape[-2:]) // _TENSORBOARD_SIDE))
    with TemporaryDirectory() as folder:
        write_video(file := Path(folder, "clip.gif"), small, fps)
        image = Summary.Image(height=small.shape[2], width=small.shape[3], encoded_image_string=file.read_bytes())
    return Summary(value=[Summary.Value(tag=tag, image=image)])
