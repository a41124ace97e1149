"""All of a training run but the engine. An engine asks for a model and for steps, and reports each step back."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from dfm import ranks
from dfm.config.load import dump_config
from dfm.data.loader import Batch
from dfm.data.prefetch import ahead
from dfm.errors import UserError
from dfm.models.build import Weights, build_model
from dfm.models.layout import Inputs
from dfm.models.packed import PackedModel
from dfm.models.plan import MakeLinear
from dfm.ops.fusion import select_ops, should_fuse
from dfm.ops.parallel import Parallel
from dfm.training import memory, weights
from dfm.training.faults import stop_requests
from dfm.training.loss import Step, build_objective, noise_batch
from dfm.training.monitor import Monitor
from dfm.training.previews import Previews
from dfm.training.run_folder import CheckpointRecord, Location, RunFolder
from dfm.training.setup import Setup
from dfm.training.share import Share
from dfm.training.sparsity import Sparsity, attention_density
from dfm.training.summary import summary

MAX_SKIPPED_IN_A_ROW = 10


class Todo(NamedTuple):
    """In this order, so that a fault in sampling cannot cost the checkpoint."""

    save: bool
    evaluate: bool
    stop: bool


class Job(ExitStack):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup, self.config, self.record, self.resume = setup, setup.config, setup.record, setup.resume
        self.architecture = self.record.architecture
        self.objective = build_objective(self.config.diffusion, self.record.origin.levels)
        self.folder = RunFolder(self.config.checkpoint.save) if self.config.checkpoint.save else None
        self.first_step = self.resume.step + 1 if self.resume else 1
        self.device = ranks.device()
        self.dtype = torch.bfloat16 if self.config.precision == "bf16" else torch.float32
        width = self.architecture.hidden_size
        is_large = width >= 1024 or width * setup.loader.pack_tokens >= 2**21  # or compiling takes hours to win back
        # Ranks that rebuilt or recomputed different things would wait for each other in different collectives.
        self.fused = ranks.least(should_fuse(self.config.model.compile, self.device, is_large))
        capacity = ranks.least(torch.cuda.mem_get_info(self.device)[1] if self.device.type == "cuda" else math.inf)
        share = Share.of(self.config, self.architecture, ranks.world_size(), setup.source.train.lengths, self.fused)
        self.recomputation = memory.least_recomputation(share, capacity)
        self.previews = Previews(setup) if self.config.samples.prompts else None
        self.monitor: Monitor | None = None  # rank 0 has one
        self.skipped_in_a_row = 0

    def __enter__(self) -> Self:
        self.stop_requested = self.enter_context(stop_requests())
        _barrier()  # every rank has read the folder before rank 0 changes it
        if ranks.rank() == 0:
            if self.folder:
                self.enter_context(self.folder.writing())
                self.folder.begin(self.record, dump_config(self.config), self.first_step)
            if self.previews:
                self.previews.begin(self.first_step)
            self.monitor = self.enter_context(Monitor(self.config, self.folder, self.first_step))
        self.say(summary(self.setup, self.device, self.fused, self.recomputation))
        return self

    def say(self, message: str) -> None:
        if self.monitor:
            self.monitor.say(message)

    @cached_property
    def initial_weights(self) -> Weights:
        return weights.InitialWeights(self.record)

    def build_model(
        self, parallel: Parallel, stage: int = 0, stages: int = 1, make_linear: MakeLinear | None = None
    ) -> PackedModel:
        model = build_model(
            self.architecture,
            parallel=parallel,
            ops=select_ops(self.device, self.fused),
            dtype=self.dtype,
            lora=self.record.lora,
            stage=stage,
            stages=stages,
            make_linear=make_linear,
        )
        model.recompute_first(self.recomputation.full, self.recomputation.selective)
        return model

    def steps(self, data_rank: int, data_ranks: int) -> Iterator[Step]:
        remaining = max(0, self.config.train.train_iters - self.first_step + 1)
        batches = islice(self.setup.loader.batches(self.first_step, data_rank, data_ranks), remaining)
        self.clock = asked = time.perf_counter()
        for step in self._noised(batches, "train"):
            self.data_time = time.perf_counter() - asked
            yield step
            asked = time.perf_counter()

    def _noised(self, batches: Iterator[Batch], purpose: str) -> Iterator[Step]:
        def prepare(batch: Batch) -> Step:
            key = self.config.rng.seed, purpose
            step = noise_batch(batch, self.objective, key, self.architecture.takes_first_frame)
            if purpose == "train":
                sparsity = Sparsity.at(self.config, self.architecture, step.number)
                for place, part in zip(batch.packs, step.microbatches, strict=True):
                    part.inputs = sparsity.apply(part.inputs, (*key, step.number, place))
            return step.to(self.device)

        return ahead(prepare, batches, min(1, self.config.dataset.num_workers))

    def finish_step(self, step: Step, grad_norm: float | Tensor, lr: float) -> Todo:
        """Call on every rank after the optimizer's step. This is where the host waits for the device."""
        totals = torch.stack(
            [step.own_loss(self.device), torch.full((), self.stop_requested.is_set(), device=self.device)]
        )
        dist.all_reduce(totals)
        (loss, stop_votes), grad_norm = totals.tolist(), float(grad_norm)
        seconds = self._lap()
        if self.monitor:
            sparsity = Sparsity.at(self.config, self.architecture, step.number)
            flops = sum(n * sparsity.flops(self.architecture, tokens) for tokens, n in Counter(step.lengths).items())
            self.monitor.step(
                {
                    "step": step.number,
                    "loss": loss,
                    "grad_norm": grad_norm,
                    "lr": float(lr),
                    "samples": len(step.lengths),
                    "tokens": sum(step.lengths),
                    "step_time_s": seconds,
                    "data_time_s": self.data_time,
                    "model_tflops": flops / seconds / ranks.world_size() / 1e12,
                }
            )
        self.skipped_in_a_row = 0 if math.isfinite(grad_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row:
            self._report_skipped(step)

        def due(interval: int | None) -> bool:
            return step.number == self.config.train.train_iters or bool(interval and step.number % interval == 0)

        if stop_votes:
            self.say(f"step {step.number}: asked to stop; the same command resumes the run")
        interval = self.config.train.eval_interval
        return Todo(
            evaluate=bool(interval) and due(interval) and not stop_votes,
            save=self.folder is not None and (due(self.config.checkpoint.save_interval) or bool(stop_votes)),
            stop=bool(stop_votes),
        )

    def _report_skipped(self, step: Step) -> None:
        by_rank: list = [None] * ranks.world_size()
        dist.all_gather_object(by_rank, [name for part in step.microbatches for name in part.non_finite_samples()])
        culprits = sorted({name for names in by_rank for name in names})
        cause = f"the loss is not finite for {culprits}" if culprits else f"a gradient is not finite for {step.names}"
        self.say(f"step {step.number} was skipped: {cause}")
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"{MAX_SKIPPED_IN_A_ROW} steps in a row were skipped, and in the last {cause}; "
                "check those samples, or lower optimizer.lr"
            )

    @torch.no_grad()
    def evaluate(
        self, step: int, predict: Callable[[Inputs], Tensor], parallel: Parallel, data_rank: int, data_ranks: int
    ) -> None:
        """Call on every rank. Validation has the same samples and noise each time, so its losses compare."""

        def predict_as_used(inputs: Inputs) -> Tensor:
            return predict(replace(inputs, density=attention_density(self.config, step)))

        if count := self.config.train.eval_iters:
            total, tokens = torch.zeros((), device=self.device), 0
            for batch in self._noised(self.setup.loader.validation_batches(count, data_rank, data_ranks), "validation"):
                for part in batch.microbatches:
                    part.loss(predict_as_used(part.inputs), parallel)
                total += batch.own_loss(self.device) * sum(batch.lengths)
                tokens += sum(batch.lengths)
            dist.all_reduce(total)
            if self.monitor:  # every pipeline stage was given the prediction, and counted it
                self.monitor.validation(step, total.item() / tokens / self.config.model.pipeline_model_parallel_size)
        if self.previews:
            latents = self.previews.denoise(predict_as_used, parallel, data_rank, data_ranks)
            if self.monitor:
                self.monitor.samples(step, self.previews.write(step, latents), self.previews.encoders.fps)
            _barrier()  # or the wait for rank 0 would count towards the next step's time
        self._lap()

    @contextmanager
    def saving(self, step: int, weights: Location, ema: Location) -> Iterator[Path]:
        """The folder for every rank to write its part of a checkpoint in. It counts once they all have."""
        assert self.folder
        path = self.folder.checkpoint_path(step)
        try:
            yield path
        except (CheckpointException, OSError) as error:  # every rank gets the first kind, whichever one failed
            cause = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
            raise UserError(
                f"could not write {path}, on a disk with {shutil.disk_usage(self.folder.path).free / 1e9:.1f} GB free "
                f"({str(cause).splitlines()[0]}); make room, and the same command resumes from the last checkpoint"
            ) from None
        _barrier()
        if ranks.rank() == 0:
            density = attention_density(self.config, step)
            record = CheckpointRecord(
                step=step,
                stamp=uuid4().hex,
                weights=weights,
                ema=ema if self.record.ema else None,
                attention_density=density,
            )
            self.folder.commit(record, keep=self.config.checkpoint.most_recent_k)
            self.say(f"step {step}: saved {path}")
        _barrier()
        self._lap()

    def was_asked_to_stop(self) -> bool:
        """Call on every rank."""
        votes = torch.tensor(float(self.stop_requested.is_set()), device="cpu")
        dist.all_reduce(votes)
        return bool(votes)

    def _lap(self) -> float:
        started, self.clock = self.clock, time.perf_counter()
        return self.clock - started


def _barrier() -> None:
    """On the host, so that no rank goes on while another's files are still being written."""
    dist.all_reduce(torch.zeros(1, device="cpu"))
