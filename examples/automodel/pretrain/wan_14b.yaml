# Wan 2.1 14B from scratch on eight nodes: four replicas, each sharded over two nodes.
base: wan_1.3b.yaml

model:
  preset: wan-14b
  context_parallel_size: 4

fsdp:
  replicas: 4

checkpoint:
  save: runs/pretrain-wan-14b
