# Adapters on a frozen Wan 2.1 14B.
base: lora_1.3b.yaml

model:
  pretrained: Wan-AI/Wan2.1-T2V-14B-Diffusers

checkpoint:
  save: runs/megatron-lora-wan-14b
