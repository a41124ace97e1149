# Adapters on a frozen Wan 2.1 1.3B.
base: wan_1.3b.yaml

lora:
  rank: 32

train:
  global_batch_size: 1

optimizer:
  lr: 1.0e-4

checkpoint:
  save: runs/lora-wan-1.3b
