# DiT-S from scratch on images or small clips, many to a pack.
model:
  preset: dit-s

dataset:
  task_encoder_seq_length: 16384

train:
  train_iters: 100000
  global_batch_size: 8

optimizer:
  lr: 2.0e-4
  min_lr: 2.0e-5

scheduler:
  lr_decay_style: cosine
  lr_warmup_iters: 1000

ema:
  decay: 0.9999

checkpoint:
  save: runs/dit-s
