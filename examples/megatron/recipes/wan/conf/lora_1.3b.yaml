# Adapters on a frozen Wan 2.1 1.3B. By default a step has one pack for each GPU.
base: finetune_1.3b.yaml

lora:
  rank: 32

train:
  global_batch_size: null

optimizer:
  lr: 1.0e-4

checkpoint:
  save: runs/megatron-lora-wan-1.3b
