# 32 GB200s.
base: perf_base.yaml

model:
  context_parallel_size: 2

ddp:
  use_megatron_fsdp: true
