# 32 GB300s. Each has room for whole weights and gradients, so only the optimizer's state is sharded.
base: perf_base.yaml

model:
  context_parallel_size: 2
