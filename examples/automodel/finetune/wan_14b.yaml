# Every weight of Wan 2.1 14B on one node.
base: wan_1.3b.yaml

model:
  pretrained: Wan-AI/Wan2.1-T2V-14B-Diffusers
  context_parallel_size: 4

checkpoint:
  save: runs/finetune-wan-14b
