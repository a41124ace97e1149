# Wan 2.1 1.3B from scratch.
engine: megatron

model:
  preset: wan-1.3b

diffusion:
  mode: pretrain

train:
  train_iters: 100000
  global_batch_size: 64

optimizer:
  lr: 1.0e-4
  min_lr: 1.0e-5

scheduler:
  lr_decay_style: cosine
  lr_warmup_iters: 1000

ema:
  decay: 0.9999

checkpoint:
  save: runs/megatron-pretrain-wan-1.3b
