import base64
import json
import math
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from dfm.cli import main
from dfm.errors import UserError
from dfm.reports import report_curves as curves
from dfm.reports.report import report
from dfm.reports.report_curves import History
from dfm.training.run_folder import METRICS, VALIDATION, RunFolder
from tests.support.ranks import run_ranks
from tests.support.run_logs import write_run
from tests.support.runs import TINY, train_with

MARKUP = '<script>alert("x")<\\script> $a_b^{$ {{ 1 + 1 }} &amp; 猫'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.texts = [], [], []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts += [text] if text.strip() else []

    def after(self, text, count):
        place = self.texts.index(text) + 1
        return self.texts[place : place + count]

    def media(self):
        """The contents of the samples, which follow the four figures."""
        return [base64.b64decode(source.partition(",")[2]) for source in self.sources[4:]]


def write_samples(run, steps, prompts, suffix=".mp4"):
    for step in steps:
        (folder := run / f"samples/step_{step:07d}").mkdir(parents=True)
        for number in range(len(prompts)):
            (folder / f"{number:02d}{suffix}").write_bytes(f"{step}:{number}".encode())
    (run / "samples/prompts.json").write_text(json.dumps(prompts))


def test_a_real_runs_page_holds_its_numbers_and_samples(tmp_path, capsys):
    from dfm.data.prepare import prepare
    from tests.support.clips import write_captioned

    write_captioned(tmp_path / "clips", "a.mp4")
    prepare(tmp_path / "clips", tmp_path / "data", model="builtin")
    sizes = TINY.model_dump(include={"num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads"})
    settings = {f"model.{key}": value for key, value in sizes.items()} | {
        "engine": "automodel",
        "dataset.path": tmp_path / "data",
        "train": {"train_iters": 2, "eval_interval": 2, "eval_iters": 0},
        "samples": {"prompts": ["a cat"], "steps": 2},
        "checkpoint.save": tmp_path / "run",
    }
    run_ranks(1, train_with, settings)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["report", str(tmp_path / "run"), "--out", str(out := tmp_path / "new/report.html")])
    assert str(out) in capsys.readouterr().out
    page = Page(out)
    assert page.after("run", 3) == ["2", "0", f"{RunFolder(tmp_path / 'run').lines()[-1]['loss']:.4f}"]
    assert page.after("engine", 1) == ["automodel"]
    assert page.media() == [(tmp_path / "run/samples/step_0000002/00.mp4").read_bytes()]


def test_only_the_keys_that_differ_are_compared_and_namesakes_are_told_apart(tmp_path):
    first = write_run(tmp_path / "a/run", [2, 1], optimizer={"lr": 0.1})
    second = write_run(tmp_path / "b/run", [3], optimizer={"lr": 0.2}, ddp={"bucket_size": 5})
    page = Page(report([first, second, first], tmp_path / "report.html"))
    compared = ["a/run", "b/run", "optimizer.lr", "0.1", "0.2", "ddp.bucket_size", "5", "The keys that the runs share"]
    assert page.after("Key", 10) == [*compared, "rng.seed", "0"]


def test_names_captions_and_settings_stay_text_and_nothing_is_fetched(tmp_path):
    run = write_run(tmp_path / MARKUP, [1.0], note=MARKUP)
    write_samples(run, [10], [MARKUP], ".png")
    page = Page(report([run], tmp_path / "report.html"))
    assert "script" not in page.tags
    assert page.texts.count(MARKUP) == 4  # in the summary, the config, and as the sample's prompt and run
    assert all(source.startswith("data:") for source in page.sources)


def test_samples_run_from_the_first_to_the_last_under_the_prompts_of_their_own_step(tmp_path):
    run = write_run(tmp_path / "run", [1.0])
    write_samples(run, range(100, 1001, 100), ["a cat"])
    (run / "samples/step_0000100/prompts.json").write_text('["a dog"]')
    page = Page(report([run], tmp_path / "report.html"))
    assert page.media() == [b"100:0", b"400:0", b"700:0", b"1000:0"]
    assert page.after("a dog", 4) == ["run", "step 100", "a cat", "run"]


def test_runs_that_are_empty_killed_or_not_finite_and_both_experts_are_shown(tmp_path):
    write_run(tmp_path / "pair/high_noise")
    killed = write_run(tmp_path / "pair/low_noise", [4.0, None, 2.0, None])
    with (killed / METRICS).open("a") as log:
        log.write('{"step": 5, "lo')
    page = Page(report([tmp_path / "pair"], tmp_path / "report.html"))
    assert page.after("high_noise", 3) == ["-", "0", "-"]
    assert page.after("low_noise", 2) == ["4", "2"]


@pytest.mark.parametrize(
    ("damaged", "out", "named"),
    [
        (None, "run/metrics.jsonl", r"ends in \.html"),
        (None, "run/run.json/report.html", "cannot write"),
        ("run.json", "report.html", "damaged"),
        ("config.yaml", "report.html", "config.yaml"),
        (METRICS, "report.html", "not JSON"),
        ("samples/prompts.json", "report.html", "prompts.json"),
    ],
)
def test_bad_input_is_named_and_nothing_is_overwritten(tmp_path, damaged, out, named):
    run = write_run(tmp_path / "run", [1.0])
    write_samples(run, [1], ["a cat"])
    if damaged:
        (run / damaged).write_text("{[\n")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(UserError, match=named):
        report([run], tmp_path / out)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_a_report_imports_no_torch(tmp_path):
    script = (
        "import sys, dfm.reports.report as r; r.report(sys.argv[1:2], sys.argv[2]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, write_run(tmp_path, [1.0]), tmp_path / "report.html"], check=True)


def history_of(losses, name="run"):
    return History(name, {METRICS: [{"step": n, "loss": loss} for n, loss in enumerate(losses, 1)], VALIDATION: []})


@given(st.lists(st.none() | st.floats(0, 1e6), max_size=30), st.integers(1, 40))
def test_smoothing_is_the_mean_of_the_recent_finite_values(losses, window):
    recent = [[it for it in losses[max(0, n + 1 - window) : n + 1] if it is not None] for n in range(len(losses))]
    expected = [sum(values) / len(values) if values else math.nan for values in recent]
    np.testing.assert_allclose(history_of(losses).smoothed(curves.LOSS, window), expected)


def test_each_run_is_drawn_in_its_own_style_and_the_legend_takes_any_name(tmp_path):
    histories = [history_of([3, 2, 1], "_hidden $a_{$"), history_of([5, 4])]
    figure = Figure(layout="constrained")
    curves.plot(axes := figure.add_subplot(), histories, curves.LOSS)
    curves.add_legend(figure, histories)
    figure.savefig(tmp_path / "figure.png")
    assert [line.get_ydata().tolist() for line in axes.lines] == [[3, 2, 1], [5, 4]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_hidden $a_{$", "run"]
    assert len({str(style) for style in curves.styles(21)}) == 21
