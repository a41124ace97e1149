"""`dfm report` as a function: one self-contained page that compares runs. Nothing here imports torch."""

import base64
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from dfm.errors import UserError
from dfm.reports import report_curves as curves
from dfm.reports.report_curves import History, Metric
from dfm.training.experts import started_runs
from dfm.training.run_folder import METRICS, RunFolder

SAMPLED_STEPS = 4
"""Of each run, from its first samples to its last. All of them would make the page too large to send."""

_METRICS = curves.LOSS, curves.VALIDATION_LOSS, curves.GRADIENT_NORM, curves.THROUGHPUT
_MEDIA = {".mp4": "video/mp4", ".png": "image/png"}


class _Sample(NamedTuple):
    step: int
    url: str


def report(runs: Sequence[str | Path], out: str | Path) -> Path:
    """Write the runs' curves, config differences and sample videos to the HTML file `out`. They may still be going."""
    out = Path(out).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"cannot write a report to {out}; name a file that ends in .html")
    named = _find_runs(runs)
    histories = [History.read(run, name) for name, run in named.items()]
    settings = [{key: _as_text(value) for key, value in run.settings().items()} for run in named.values()]
    rows = {key: [own.get(key, "") for own in settings] for own in settings for key in own}

    templates = Environment(loader=PackageLoader("dfm.reports", ""), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("report.html.jinja").render(
        names=list(named),
        styles=curves.styles(len(named)),
        summaries=[_summary(history, curves.smoothing_window(histories)) for history in histories],
        figures={metric.title: _figure(histories, metric) for metric in _METRICS},
        differing={key: values for key, values in rows.items() if len(set(values)) > 1},
        shared={key: values[0] for key, values in rows.items() if len(set(values)) == 1},
        samples=_samples_by_prompt(named),
        sampled_steps=SAMPLED_STEPS,
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")  # a folder's name need not be UTF-8
    except OSError as error:
        raise UserError(f"cannot write {out} ({error.strerror}); name another file") from None
    return out


def _find_runs(paths: Sequence[str | Path]) -> dict[str, RunFolder]:
    """Each run by as much of its path as tells it from the others."""
    if not paths:
        raise UserError("there is no run to report on; name at least one run folder")
    folders = []
    for path in (Path(path).expanduser() for path in paths):
        for run in started_runs(path) or [RunFolder(path)]:
            run.record()
            folders.append(Path(os.path.normpath(run.path.absolute())))
    root = os.path.commonpath([folder.parent for folder in folders])
    return {str(folder.relative_to(root)): RunFolder(folder) for folder in folders}


def _summary(history: History, window: int) -> dict[str, str]:
    def number(values: np.ndarray, form: str) -> str:
        finite = values[np.isfinite(values)]
        return format(np.median(finite), form) if len(finite) else "-"

    steps, norms = history.series(curves.GRADIENT_NORM)
    return {
        "Step": number(steps[-1:], ",.0f"),
        "Skipped steps": f"{np.isnan(norms).sum():,}",
        "Smoothed loss": number(history.smoothed(curves.LOSS, window)[-1:], ".4f"),
        "Validation loss": number(history.series(curves.VALIDATION_LOSS)[1][-1:], ".4f"),
        "Median s/step": number(history.series(Metric("", METRICS, "step_time_s"))[1], ".3g"),
        "Median TFLOP/s": number(history.series(curves.THROUGHPUT)[1], ".4g"),
    }


def _figure(histories: Sequence[History], metric: Metric) -> str:
    """It has no legend: the page's own has a font for every script."""
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    curves.plot(figure.add_subplot(), histories, metric)
    figure.savefig(png := io.BytesIO(), format="png", dpi=160)
    return _data_url(png.getvalue(), _MEDIA[".png"])


def _data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _samples_by_prompt(runs: dict[str, RunFolder]) -> dict[str, dict[str, list[_Sample]]]:
    found: dict[str, dict[str, list[_Sample]]] = {}
    for name, run in runs.items():
        folders = sorted(run.path.glob("samples/step_" + "[0-9]" * 7))
        places = np.linspace(0, len(folders) - 1, min(SAMPLED_STEPS, len(folders))).round().astype(int)
        for folder in (folders[place] for place in places):
            for number, prompt in enumerate(_prompts(folder)):
                for suffix, kind in _MEDIA.items():
                    if (file := folder / f"{number:02d}{suffix}").is_file():
                        sample = _Sample(int(folder.name.removeprefix("step_")), _data_url(file.read_bytes(), kind))
                        found.setdefault(prompt, {}).setdefault(name, []).append(sample)
    return found


def _prompts(folder: Path) -> list[str]:
    """A step's own list comes first, since a resumed run may have changed its prompts."""
    file = own if (own := folder / "prompts.json").exists() else folder.parent / own.name
    try:
        return list(map(str, json.loads(file.read_bytes())))
    except (OSError, ValueError, TypeError):
        raise UserError(f"{file} is missing or damaged; restore it, or move {folder} away") from None
