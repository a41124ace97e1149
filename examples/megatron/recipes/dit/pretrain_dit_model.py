"""Pretrain DiT on the Megatron engine: `torchrun --nproc-per-node 8 pretrain_dit_model.py -c conf/dit_s.yaml`."""

from dfm.cli.train import recipe

if __name__ == "__main__":
    recipe({"engine": "megatron", "model": {"preset": "dit-s"}})
