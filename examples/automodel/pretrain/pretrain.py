"""Pretrain on the AutoModel engine: `torchrun --nproc-per-node 8 pretrain.py -c wan_1.3b.yaml [key=value ...]`."""

from dfm.cli.train import recipe

if __name__ == "__main__":
    recipe({"engine": "automodel", "diffusion": {"mode": "pretrain"}})
