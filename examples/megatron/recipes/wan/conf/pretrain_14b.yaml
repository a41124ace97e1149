# Wan 2.1 14B from scratch, on 64 GPUs or more.
base: pretrain_1.3b.yaml

model:
  preset: wan-14b
  context_parallel_size: 4

ddp:
  use_megatron_fsdp: true

checkpoint:
  save: runs/megatron-pretrain-wan-14b
