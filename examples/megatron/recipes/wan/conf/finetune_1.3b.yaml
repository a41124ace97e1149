# Every weight of Wan 2.1 1.3B.
engine: megatron

model:
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

diffusion:
  mode: finetune

train:
  train_iters: 2000
  global_batch_size: 8

optimizer:
  lr: 5.0e-6

checkpoint:
  save: runs/megatron-finetune-wan-1.3b
