"""How long sparse attention, token routing and Muon take to reach a dense AdamW run's held-out loss, on real clips.

    python -m benchmarks.time_to_loss WORK [--long]

Each takes an hour or more of one core, on a machine that does nothing else. Finished runs in WORK are not repeated.
"""

import argparse
import json
import math
import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.real_clips import CAPTIONS, FRAMES, write_real_clips
from dfm import ranks
from dfm.automodel import engine
from dfm.config.load import load_config
from dfm.inference.generate import generate
from dfm.inference.source import open_model
from dfm.models.build import build_model, load_weights
from dfm.ops.parallel import Parallel
from dfm.training.job import Job
from dfm.training.loss import build_objective, noise_batch
from dfm.training.run_folder import Location, RunFolder
from dfm.training.setup import Setup, set_up
from dfm.training.sparsity import Sparsity

type Settings = dict[str, Any]
type Curve = list[dict[str, float]]  # step, seconds and loss at each checkpoint

TRAIN_CLIPS, HELD_OUT_CLIPS = 900, 18
TUNING_SEED, SEEDS = 0, (1, 2, 3)
FIRST_RATES = {"adam": 1e-3, "muon": 2e-3}

# At a constant rate, with the EMA as the model, every checkpoint is as good as a run that was planned to end there.
BASELINE: Settings = {
    "engine": "automodel",
    "model.preset": "wan-1.3b",
    "model.num_layers": 5,
    "model.hidden_size": 96,
    "model.ffn_hidden_size": 256,
    "model.num_attention_heads": 3,
    "diffusion.mode": "pretrain",
    "dataset.num_workers": 0,
    "optimizer.optimizer": "adam",
    "optimizer.adam_beta2": 0.99,
    "scheduler.lr_warmup_iters": 20,
    "ema.decay": 0.99,
    "train.train_iters": 1000,
    "checkpoint.save_interval": 50,
}
MUON = {"optimizer.optimizer": "muon"}
SPARSE = {"model.attention_density": 0.25}
ROUTING = {"model.routing_share": 0.5, "model.routing_outer_layers": 1}
BASELINE_NAME = "dense AdamW"
UNTIL_REACHED = {"train.train_iters": 2000}
METHODS: dict[str, Settings] = {
    BASELINE_NAME: {},
    "Muon": UNTIL_REACHED | MUON,
    "sparse attention": UNTIL_REACHED | SPARSE,
    "token routing": UNTIL_REACHED | ROUTING,
    "sparse and routing": UNTIL_REACHED | SPARSE | ROUTING,
    "all three": UNTIL_REACHED | MUON | SPARSE | ROUTING,
}

# A run four times as long, against the preset with a closing dense phase. fp32 is quick on any CPU.
LONG: Settings = {"precision": "fp32", "checkpoint.save_interval": 500, "rng.seed": SEEDS[0]}
CLOSING = {"model.attention_dense_iters": 500, "model.routing_dense_iters": 500}
LONG_DENSE = LONG | {"train.train_iters": 4000}
LONG_FAST = LONG | MUON | SPARSE | ROUTING | CLOSING | {"train.train_iters": 3000}


class ScoredJob(Job):
    """Scores each checkpoint, outside the steps' time, and stops once one reaches the target."""

    def __init__(self, setup: Setup, score: Callable[[RunFolder, int], float], target: float) -> None:
        super().__init__(setup)
        self.score, self.target, self.losses = score, target, dict[int, float]()

    @contextmanager
    def saving(self, step: int, weights: Location, ema: Location) -> Iterator[Path]:
        with super().saving(step, weights, ema) as folder:
            yield folder
        assert self.folder
        self.losses[step] = self.score(self.folder, step)
        if self.losses[step] <= self.target:
            self.stop_requested.set()
        self._lap()


class Experiment:
    def __init__(self, work: Path) -> None:
        self.work = work
        if not (work / "held-out").exists():
            write_real_clips(work, TRAIN_CLIPS, HELD_OUT_CLIPS)
        setup = self._set_up({"dataset.path": str(work / "held-out"), "train.global_batch_size": HELD_OUT_CLIPS})
        objective = build_objective(setup.config.diffusion)
        self.held_out = noise_batch(next(setup.loader.batches(1, 0, 1)), objective, ("held-out",))

    def _set_up(self, settings: Settings) -> Setup:
        overrides = [f"{key}={json.dumps(value)}" for key, value in (BASELINE | settings).items()]
        return set_up(load_config(overrides=overrides), world_size=1)

    def curve(self, name: str, settings: Settings, target: float = 0) -> Curve:
        run = RunFolder(self.work / "runs" / name.replace(" ", "-"))
        if not (result := run.path / "curve.json").exists():
            shutil.rmtree(run.path, ignore_errors=True)
            paths = {"dataset.path": str(self.work / "train"), "checkpoint.save": str(run.path)}
            with ScoredJob(self._set_up(settings | paths), self.loss, target) as job:
                engine.run(job)
            seconds = [0, *accumulate(line["step_time_s"] for line in run.lines())]
            points = [{"step": step, "seconds": seconds[step], "loss": loss} for step, loss in job.losses.items()]
            result.write_text(json.dumps(points))
        return json.loads(result.read_text())

    @torch.no_grad()
    def loss(self, run: RunFolder, step: int) -> float:
        """Of the model that `dfm generate --ema` would run: at its own density, and with no token routed."""
        opened = open_model(run.path, step, ema=True)
        model = load_weights(build_model(opened.architecture), opened.experts["transformer"](), torch.device("cpu"))
        as_used = Sparsity(opened.sparse_attention.get("transformer", 1.0))
        parts = self.held_out.microbatches
        return sum(part.loss(model(as_used.apply(part.inputs, ())), Parallel()).item() for part in parts)

    def best_rate(self, name: str, settings: Settings) -> tuple[float, Curve]:
        """Double or halve the rate until both of its neighbours end worse."""
        curves: dict[float, Curve] = {}
        best = FIRST_RATES[(BASELINE | settings)["optimizer.optimizer"]]
        while untried := [rate for rate in (best, best / 2, best * 2) if rate not in curves]:
            curves[untried[0]] = self.curve(run_name(name, untried[0]), settings | {"optimizer.lr": untried[0]})
            best = min(curves, key=lambda rate: curves[rate][-1]["loss"])
        print(f"{name}: {', '.join(f'{curves[rate][-1]["loss"]:.4f} at {rate:g}' for rate in sorted(curves))}")
        return best, curves[best]


def run_name(name: str, rate: float) -> str:
    return f"{name}-{rate:g}"


def reached(curve: Curve, target: float, clock: str) -> float:
    """When the loss first falls to the target, between the checkpoints on either side."""
    for before, after in pairwise(curve):
        if after["loss"] <= target:
            share = (before["loss"] - target) / (before["loss"] - after["loss"])
            return before[clock] + share * (after[clock] - before[clock])
    return math.inf


def best_of(curve: Curve) -> dict[str, float]:
    return min(curve, key=lambda point: point["loss"])


def report(curves: dict[str, list[Curve]]) -> None:
    """A seed's target is the best loss of the baseline with that seed."""
    goals = list(map(best_of, curves[BASELINE_NAME]))
    print("| Method | ms a step | Steps to the loss | Speed-up | Geometric mean |\n" + "| --- " * 5 + "|")
    for method, runs in curves.items():
        pairs = list(zip(goals, runs, strict=True))
        step_ms = statistics.mean(1000 * run[-1]["seconds"] / run[-1]["step"] for run in runs)
        steps = ", ".join(f"{reached(run, goal['loss'], 'step'):.0f}" for goal, run in pairs)
        ratios = [goal["seconds"] / reached(run, goal["loss"], "seconds") for goal, run in pairs]
        speed_ups, mean = ", ".join(f"{ratio:.2f}" for ratio in ratios), math.prod(ratios) ** (1 / len(ratios))
        print(f"| {method} | {step_ms:.0f} | {steps} | {speed_ups} | {mean:.2f} |")


def plot(curves: dict[str, list[Curve]], file: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for number, (axes, seed) in enumerate(zip(figure.subplots(1, len(SEEDS), sharey=True), SEEDS, strict=True)):
        for method, runs in curves.items():
            axes.plot(*zip(*((point["seconds"], point["loss"]) for point in runs[number]), strict=True), label=method)
        axes.axhline(best_of(curves[BASELINE_NAME][number])["loss"], color="grey", linestyle=":")
        axes.set(title=f"seed {seed}", xlabel="wall seconds", xlim=0, ylim=(0.4, 0.7))
    figure.axes[0].set_ylabel("held-out loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=90)


def race(experiment: Experiment) -> None:
    tuning = {"rng.seed": TUNING_SEED, "checkpoint.save_interval": None}
    rates = {
        name: experiment.best_rate(f"tune-{name}", tuning | {"optimizer.optimizer": name})[0] for name in FIRST_RATES
    }
    curves: dict[str, list[Curve]] = defaultdict(list)
    for seed in SEEDS:  # the methods take turns, so that a slow spell does not fall on only one
        target = 0.0
        for method, settings in METHODS.items():
            own = {"optimizer.lr": rates[(BASELINE | settings)["optimizer.optimizer"]], "rng.seed": seed}
            curves[method].append(experiment.curve(f"{method}-{seed}", settings | own, target))
            target = best_of(curves[BASELINE_NAME][-1])["loss"]
    report(curves)
    plot(curves, experiment.work / "time-to-loss.png")


def long_race(experiment: Experiment) -> None:
    """One seed, with the rates tuned again for this length. Only runs this long give samples that show anything."""
    dense_rate, dense = experiment.best_rate("long-dense", LONG_DENSE)
    fast_rate, fast = experiment.best_rate("long-fast", LONG_FAST)
    print("| Loss | Dense: steps | Seconds | All three: steps | Seconds |\n" + "| --- " * 5 + "|")
    for goal in dense[1::2]:
        cells = goal["step"], goal["seconds"], *(reached(fast, goal["loss"], clock) for clock in ("step", "seconds"))
        print(f"| {goal['loss']:.3f} | {' | '.join(f'{cell:.0f}' for cell in cells)} |")
    dense_run, fast_run = run_name("long-dense", dense_rate), run_name("long-fast", fast_rate)
    shown = [
        (dense_run, BASELINE_NAME, dense[-1]),
        (fast_run, "all three", fast[-2]),
        (fast_run, "closed dense", fast[-1]),
    ]
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    for axes, (run, label, point) in zip(figure.subplots(len(shown)), shown, strict=True):
        options: Settings = {"step": point["step"], "ema": True, "steps": 16, "guidance": 1}
        out = experiment.work / "samples" / f"{label}.mp4"
        files = generate(experiment.work / "runs" / run, 2 * [*CAPTIONS.values()], out, **options)
        axes.imshow(np.hstack([iio.imread(file, plugin="pyav", index=FRAMES // 2) for file in files]))
        axes.set_title(f"{label}, step {point['step']}: held-out loss {point['loss']:.3f}", loc="left", fontsize=10)
        axes.set_axis_off()
    figure.savefig(experiment.work / "time-to-loss-samples.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the data, the runs and the figures")
    parser.add_argument("--long", action="store_true", help="race the preset alone over longer runs, and show samples")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with ranks.process_group():
        (long_race if options.long else race)(Experiment(options.work))


if __name__ == "__main__":
    main()
