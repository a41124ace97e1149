"""How long sparse attention, token routing and Muon take to reach a dense AdamW run's held-out loss, on real clips.

    python -m benchmarks.time_to_loss WORK

About 30 minutes of one core. Finished runs in WORK are not repeated. Runs are judged by their steps' process CPU time,
which other work on the machine disturbs far less than wall time; both are recorded.
"""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.real_clips import write_real_clips
from dfm import ranks
from dfm.automodel import engine
from dfm.config.load import load_config
from dfm.inference.source import open_model
from dfm.models.build import build_model, load_weights
from dfm.ops.parallel import Parallel
from dfm.training.job import Job, Todo
from dfm.training.loss import Step, build_objective, noise_batch
from dfm.training.run_folder import RunFolder
from dfm.training.setup import set_up
from dfm.training.sparsity import Sparsity

type Settings = dict[str, Any]
type Curve = list[dict[str, float]]  # step, cpu_s, wall_s and loss at each checkpoint

TRAIN_CLIPS, HELD_OUT_CLIPS = 900, 18
TUNING_SEED, SEEDS = 0, (1, 2, 3)
FIRST_RATE = 4e-3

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
    "train.train_iters": 400,
    "checkpoint.save_interval": 50,
    "checkpoint.most_recent_k": -1,
}
MUON = {"optimizer.optimizer": "muon"}
SPARSE = {"model.attention_density": 0.25}
ROUTING = {"model.routing_share": 0.5, "model.routing_outer_layers": 1}
LONGER = {"train.train_iters": 550}  # cheaper steps, for about the same time
METHODS: dict[str, Settings] = {
    "dense AdamW": {},
    "Muon": MUON,
    "sparse attention": SPARSE | LONGER,
    "token routing": ROUTING | LONGER,
    "sparse and routing": SPARSE | ROUTING,
    "all three": MUON | SPARSE | ROUTING,
}
# What it costs to end with weights that stock Diffusers can run.
CLOSED = METHODS["all three"] | {
    "train.train_iters": 300,
    "model.attention_dense_iters": 50,
    "model.routing_dense_iters": 50,
}


class TimedJob(Job):
    """Keeps each step's CPU time, which like `step_time_s` takes in loading its data and leaves out saving."""

    cpu_times: list[float]

    def steps(self, data_rank: int, data_ranks: int) -> Iterator[Step]:
        self.cpu_times, self.started = [], time.process_time()
        for step in super().steps(data_rank, data_ranks):
            yield step
            self.started = time.process_time()

    def finish_step(self, *arguments: Any) -> Todo:
        todo = super().finish_step(*arguments)
        self.cpu_times.append(time.process_time() - self.started)
        return todo


class Experiment:
    def __init__(self, work: Path) -> None:
        self.work = work
        if not (work / "held-out").exists():
            write_real_clips(work, TRAIN_CLIPS, HELD_OUT_CLIPS)
        setup = self._set_up({"dataset.path": str(work / "held-out"), "train.global_batch_size": HELD_OUT_CLIPS})
        objective = build_objective(setup.config.diffusion)
        self.held_out = noise_batch(next(setup.loader.batches(1, 0, 1)), objective, ("held-out",))

    def _set_up(self, settings: Settings) -> Any:
        overrides = [f"{key}={json.dumps(value)}" for key, value in (BASELINE | settings).items()]
        return set_up(load_config(overrides=overrides), world_size=1)

    def curve(self, name: str, settings: Settings) -> Curve:
        run = RunFolder(self.work / "runs" / name)
        if not (result := run.path / "curve.json").exists():
            shutil.rmtree(run.path, ignore_errors=True)
            paths = {"dataset.path": str(self.work / "train"), "checkpoint.save": str(run.path)}
            with TimedJob(self._set_up(settings | paths)) as job:
                engine.run(job)
            walls = [line["step_time_s"] for line in run.lines()]
            (run.path / "times.json").write_text(json.dumps({"cpu_s": job.cpu_times, "wall_s": walls}))
            cpu, wall = [0, *accumulate(job.cpu_times)], [0, *accumulate(walls)]
            steps = [checkpoint.step for checkpoint in run.checkpoints()]
            points = [{"step": n, "cpu_s": cpu[n], "wall_s": wall[n], "loss": self.loss(run, n)} for n in steps]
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

    def best_rate(self, optimizer: str) -> float:
        """Double or halve the rate until both of its neighbours end worse."""
        losses: dict[float, float] = {}
        best = FIRST_RATE
        while untried := [rate for rate in (best, best / 2, best * 2) if rate not in losses]:
            settings = {"optimizer.optimizer": optimizer, "optimizer.lr": untried[0], "rng.seed": TUNING_SEED}
            curve = self.curve(f"tune-{optimizer}-{untried[0]:g}", settings | {"checkpoint.save_interval": None})
            losses[untried[0]] = curve[-1]["loss"]
            best = min(losses, key=losses.__getitem__)
        print(f"{optimizer}: {', '.join(f'{losses[rate]:.4f} at {rate:g}' for rate in sorted(losses))}")
        return best


def reached(curve: Curve, target: float, clock: str) -> float | None:
    """When the loss first falls to the target, between the checkpoints on either side."""
    if curve[0]["loss"] <= target:
        return curve[0][clock]
    for before, after in pairwise(curve):
        if after["loss"] <= target:
            share = (before["loss"] - target) / (before["loss"] - after["loss"])
            return before[clock] + share * (after[clock] - before[clock])
    return None


def report(curves: dict[str, list[Curve]], closed: Curve) -> None:
    """A seed's target is the best loss of the baseline with that seed."""
    goals = [min(curve, key=lambda point: point["loss"]) for curve in curves["dense AdamW"]]
    print("| Method | CPU ms a step | Steps to the loss | Speed-up by CPU time | By wall time |\n" + "| --- " * 5 + "|")
    for method, runs in curves.items():
        cells = [method, f"{statistics.mean(1000 * run[-1]['cpu_s'] / run[-1]['step'] for run in runs):.0f}"]
        for clock in ("step", "cpu_s", "wall_s"):
            times = [(goal[clock], reached(run, goal["loss"], clock)) for goal, run in zip(goals, runs, strict=True)]
            form = "{own:.0f}" if clock == "step" else "{ratio:.2f}x"
            cells.append(", ".join(form.format(own=own, ratio=base / own) if own else "never" for base, own in times))
        print(f"| {' | '.join(cells)} |")
    for goal, end in zip(goals, closed, strict=True):
        print(
            f"baseline: {goal['loss']:.3f} after {goal['cpu_s']:.0f} CPU s; "
            f"all three, closing dense: {end['loss']:.3f} after {end['cpu_s']:.0f}"
        )


def plot(curves: dict[str, list[Curve]], file: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for number, (axes, seed) in enumerate(zip(figure.subplots(1, len(SEEDS), sharey=True), SEEDS, strict=True)):
        for method, runs in curves.items():
            axes.plot(*zip(*((point["cpu_s"], point["loss"]) for point in runs[number]), strict=True), label=method)
        target = min(point["loss"] for point in curves["dense AdamW"][number])
        axes.axhline(target, color="grey", linestyle=":")
        axes.set(title=f"seed {seed}", xlabel="CPU seconds", xlim=0, ylim=(0.45, 0.7))
    figure.axes[0].set_ylabel("held-out loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the data, the runs and the figure")
    work = parser.parse_args().work
    torch.set_num_threads(1)
    with ranks.process_group():
        experiment = Experiment(work)
        rates = {optimizer: experiment.best_rate(optimizer) for optimizer in ("adam", "muon")}
        curves: dict[str, list[Curve]] = {method: [] for method in METHODS}
        for seed in SEEDS:  # the methods take turns, so that a busy spell does not fall on only one
            for method, settings in METHODS.items():
                own = {"optimizer.lr": rates[(BASELINE | settings)["optimizer.optimizer"]], "rng.seed": seed}
                curves[method].append(experiment.curve(f"{method.replace(' ', '-')}-{seed}", settings | own))
        closed = [
            experiment.curve(f"closed-{seed}", CLOSED | {"optimizer.lr": rates["muon"], "rng.seed": seed})[-1]
            for seed in SEEDS
        ]
    report(curves, closed)
    plot(curves, work / "time-to-loss.png")


if __name__ == "__main__":
    main()
