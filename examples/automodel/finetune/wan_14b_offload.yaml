# Every weight of Wan 2.1 14B on one GPU. Weights, gradients and Adam's state take about 230 GB of host memory.
base: wan_1.3b.yaml

model:
  pretrained: Wan-AI/Wan2.1-T2V-14B-Diffusers

fsdp:
  cpu_offload: true

train:
  global_batch_size: 1

checkpoint:
  save: runs/finetune-wan-14b-offload
