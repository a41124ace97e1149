# Wan 1.3B on eight H100s, with one clip of 32,760 tokens for each GPU.
base: perf_base.yaml

model:
  preset: wan-1.3b

dataset:
  mock_shapes: [[21, 60, 104]]

train:
  global_batch_size: 8
