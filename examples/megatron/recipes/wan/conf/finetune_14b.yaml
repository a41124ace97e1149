# Every weight of Wan 2.1 14B on one node.
base: finetune_1.3b.yaml

model:
  pretrained: Wan-AI/Wan2.1-T2V-14B-Diffusers
  context_parallel_size: 8

ddp:
  use_megatron_fsdp: true

checkpoint:
  save: runs/megatron-finetune-wan-14b
