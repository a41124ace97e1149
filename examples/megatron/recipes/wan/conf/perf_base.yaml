# What the perf configs share: Wan 14B on mock clips of 37,440 tokens, for 20 steps, with nothing saved.
engine: megatron

model:
  preset: wan-14b

dataset:
  mock: true
  mock_shapes: [[24, 60, 104]]

diffusion:
  mode: pretrain

train:
  train_iters: 20
  global_batch_size: 64

optimizer:
  lr: 5.0e-6

checkpoint:
  save: null
