# Wan 1.3B on one H100, one clip of 32,760 tokens a step.
base: perf_base.yaml

model:
  preset: wan-1.3b

dataset:
  mock_shapes: [[21, 60, 104]]

train:
  global_batch_size: 1
