# DiT-B from scratch with EDM, sharded over all ranks:
#   torchrun --nproc-per-node 8 -m dfm train -c dit_b.yaml dataset.path=/data/images
engine: automodel

model:
  preset: dit-b

dataset:
  task_encoder_seq_length: 16384

train:
  train_iters: 100000
  global_batch_size: 8

optimizer:
  lr: 1.0e-4
  min_lr: 1.0e-5

scheduler:
  lr_decay_style: cosine
  lr_warmup_iters: 1000

ema:
  decay: 0.9999

checkpoint:
  save: runs/dit-b
