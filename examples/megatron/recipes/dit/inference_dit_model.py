"""`dfm generate`: `python inference_dit_model.py RUN --prompt TEXT --out FILE [--sampler heun|euler]`."""

import sys

from dfm.cli import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
