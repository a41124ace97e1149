"""`dfm prepare`: `python prepare_dit_dataset.py SRC OUT --vae VAE --text-encoder T5`."""

import sys

from dfm.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
