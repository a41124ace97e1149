"""Train Wan on Megatron: `torchrun --nproc-per-node 8 pretrain_wan.py --config-file conf/FILE [key=value ...]`."""

from dfm.cli.train import recipe

if __name__ == "__main__":
    recipe({"engine": "megatron"})
