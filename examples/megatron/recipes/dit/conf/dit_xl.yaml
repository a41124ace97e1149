# DiT-XL from scratch on long clips, each split over two GPUs.
base: dit_s.yaml

model:
  preset: dit-xl
  context_parallel_size: 2

dataset:
  task_encoder_seq_length: null # that of the longest clip

diffusion:
  log_sigma_mean: 0.5 # a clip repeats itself from frame to frame, so it takes more noise to hide than an image

train:
  global_batch_size: 64

optimizer:
  lr: 1.0e-4

checkpoint:
  save: runs/dit-xl
