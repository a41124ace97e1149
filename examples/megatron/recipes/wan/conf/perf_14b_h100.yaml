# 128 H100s. With the state sharded and the tokens split four ways, nothing is recomputed.
base: perf_base.yaml

model:
  context_parallel_size: 4

ddp:
  use_megatron_fsdp: true

train:
  global_batch_size: 128
