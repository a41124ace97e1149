"""Training curves laid over each other, for `dfm report` and the convergence notebooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from dfm.training.run_folder import METRICS, VALIDATION, RunFolder

# Okabe and Ito's colours, which colour-blind readers can tell apart. With the dashes, equal curves all stay visible.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
DASHES = ("solid", "dashed", "dotted")


class Metric(NamedTuple):
    title: str
    log: str
    key: str


LOSS = Metric("Training loss", METRICS, "loss")
VALIDATION_LOSS = Metric("Validation loss", VALIDATION, "loss")
GRADIENT_NORM = Metric("Gradient norm", METRICS, "grad_norm")
THROUGHPUT = Metric("Model TFLOP/s on each rank", METRICS, "model_tflops")


@dataclass(frozen=True)
class History:
    name: str
    logs: dict[str, list[dict[str, Any]]]

    @classmethod
    def read(cls, run: RunFolder, name: str) -> Self:
        return cls(name, {log: run.lines(log) for log in (METRICS, VALIDATION)})

    def series(self, metric: Metric) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps and their values, which are NaN where the run had no finite one."""
        lines = self.logs[metric.log]
        return np.array([line["step"] for line in lines], int), np.array(
            [line.get(metric.key) for line in lines], float
        )

    def smoothed(self, metric: Metric, window: int) -> NDArray[np.float64]:
        """At each step, the mean of the finite values among the last `window`."""
        values = self.series(metric)[1]
        finite = np.isfinite(values)

        def recent(terms: NDArray[Any]) -> NDArray[np.float64]:
            return np.convolve(terms, np.ones(window))[: len(terms)] if len(terms) else np.empty(0)

        counts = recent(finite)
        return recent(np.where(finite, values, 0)) / np.where(counts, counts, np.nan)


def smoothing_window(histories: Sequence[History]) -> int:
    """A twentieth of the longest run, and the same for all, so that their curves compare."""
    return int(np.clip(max(len(history.logs[METRICS]) for history in histories) // 20, 1, 1000))


def styles(count: int) -> list[dict[str, Any]]:
    pairs = zip(range(count), cycle(COLOURS), cycle(DASHES))
    return [{"color": colour, "linestyle": dash, "linewidth": 2} for _, colour, dash in pairs]


def plot(axes: Axes, histories: Sequence[History], metric: Metric) -> None:
    """Values that every step has are drawn faintly, under their running mean."""
    window = smoothing_window(histories) if metric.log == METRICS else 1
    for history, style in zip(histories, styles(len(histories)), strict=True):
        steps, values = history.series(metric)
        if window > 1:
            axes.plot(steps, values, color=style["color"], alpha=0.15, linewidth=0.6, zorder=1)
        axes.plot(steps, history.smoothed(metric, window), marker="." if len(steps) < 40 else None, **style)
    finish(axes, metric.title + f", mean of {window} steps" * (window > 1))
    values = np.concatenate([history.series(metric)[1] for history in histories])
    if not len(values := values[np.isfinite(values)]):
        axes.set(xticks=[], yticks=[], xlabel="")
        axes.text(0.5, 0.5, "none recorded", transform=axes.transAxes, ha="center", color="gray")
    elif metric is THROUGHPUT:
        axes.set_ylim(bottom=0)
    elif values.max() > 20 * values.min() > 0:
        axes.set_yscale("log")


def finish(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def add_legend(figure: Figure, histories: Sequence[History]) -> None:
    handles = [Line2D([], [], **style) for style in styles(len(histories))]
    names = [history.name for history in histories]
    for text in figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False).get_texts():
        text.set_parse_math(False)
