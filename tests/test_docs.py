"""The manual's commands run, with a tiny model in place of Wan's weights, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.generation import prepared
from tests.support.pipelines import save_tiny_pipeline
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
SMALLER = {"train": "train.train_iters=2", "generate": "--steps 2 --height 32 --width 32 --frames 5"}
NARROWER = "model.num_layers=1 model.hidden_size=24 model.ffn_hidden_size=8 model.num_attention_heads=2"


def commands_of(page, pipeline):
    """Those that need no cluster, no file of the reader's, and no word in capitals filled in."""
    blocks = "".join(re.findall(r"^```(?:sh|bash)\n(.*?)^```", page.read_text(), re.M | re.S)).replace("\\\n", "")
    for line in blocks.replace("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", pipeline).splitlines():
        if line.startswith("dfm ") and not re.search(r"\.\.\.|\b[A-Z]{3,}\b|\.yaml|dfm_shards", line):
            words = shlex.split(line, comments=True)[1:]
            yield words + SMALLER.get(words[0], "").split() + (NARROWER.split() if "--mock" in words else [])


def run_commands(commands):
    from dfm.cli import main

    for words in commands:
        with pytest.raises(SystemExit) as ended:
            main(words)
        assert not ended.value.code, words


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", *(f"docs/{n}.md" for n in ("data", "training", "lora", "generation"))])
def test_the_commands_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    save_tiny_pipeline(tmp_path / "wan")
    commands, data = list(commands_of(ROOT / name, "wan")), prepared(tmp_path, tmp_path / "wan")
    if commands[0][0] == "prepare":
        shutil.rmtree(data)
    elif name == "docs/lora.md":
        shutil.copytree(data.rename("cats"), data / "cats")
    elif name == "docs/generation.md":
        commands.insert(0, [*next(commands_of(ROOT / "docs/training.md", "wan")), "checkpoint.save=runs/cats"])
    before = set(tmp_path.rglob("*"))
    run_ranks(1, run_commands, commands)
    assert set(tmp_path.rglob("*")) > before


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
