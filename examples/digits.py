"""Train a small DiT on scikit-learn's handwritten digits, and count the generated ones that read as prompted.

    python examples/digits.py runs/digits

It needs scikit-learn, and downloads google-t5/t5-small. The digits are Alpaydin and Kaynak's, from the UCI repository.
"""

from pathlib import Path

import numpy as np
from einops import rearrange, reduce, repeat
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from dfm.cli import new_app, run
from dfm.config.load import load_config
from dfm.data.prepare import prepare
from dfm.inference.generate import generate
from dfm.train import train

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CAPTIONS = [f"the digit {name}" for name in NAMES]
CONFIG = Path(__file__).parent / "megatron/recipes/dit/conf/digits.yaml"
ZOOM = 8  # the built-in VAE averages boxes of this side, so each of a digit's 8 x 8 values becomes one latent
INK = 255 / 16  # grey levels to one of the dataset's
TRIES = 20  # for each digit


def write_pictures(folder: Path, digits: np.ndarray, labels: np.ndarray) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, (digit, label) in enumerate(zip(digits, labels, strict=True)):
        grey = repeat(digit * INK, "(h w) -> (h y) (w x)", h=8, y=ZOOM, x=ZOOM)
        Image.fromarray(grey.round().astype(np.uint8)).save(folder / f"{number:04d}.png")
        (folder / f"{number:04d}.txt").write_text(CAPTIONS[label])


def read_as_prompted(out: Path) -> float:
    """Prepare, train and generate under `out`, and return the share that a classifier of real digits agrees with."""
    digits, labels = load_digits(return_X_y=True)
    write_pictures(out / "pictures", digits, labels)
    prepare(out / "pictures", out / "data", vae="builtin", text_encoder="google-t5/t5-small", progress=True)
    train(load_config(CONFIG, defaults={"dataset": {"path": str(out / "data")}, "checkpoint": {"save": out / "run"}}))
    files = generate(out / "run", CAPTIONS * TRIES, out / "generated/digit.png", steps=12, guidance=2)

    pictures = np.stack([np.array(Image.open(file).convert("L")) for file in files])
    framed = np.pad(pictures, [(0, 0), (ZOOM, ZOOM), (ZOOM, ZOOM)])
    Image.fromarray(rearrange(framed, "(n digit) h w -> (digit h) (n w)", digit=10)).save(out / "digits.png")
    generated = reduce(pictures / INK, "n (h y) (w x) -> n (h w)", "mean", y=ZOOM, x=ZOOM)
    return SVC(gamma=0.001).fit(digits, labels).score(generated, list(range(10)) * TRIES)


def main(out: Path) -> None:
    print(f"{read_as_prompted(out):.1%} of the digits in {out / 'digits.png'} read as prompted")


if __name__ == "__main__":
    app = new_app()
    app.command(help=__doc__)(main)
    run(app)
