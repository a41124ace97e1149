# Pretraining with sparse attention, token routing and Muon, on either engine. docs/fast-training.md has the evidence.
# Give a long run a closing phase, with model.attention_dense_iters and model.routing_dense_iters. It lowers the loss,
# and without it the weights need sparse attention, which stock Diffusers lacks.
model:
  preset: wan-1.3b
  attention_density: 0.25
  routing_share: 0.5

diffusion:
  mode: pretrain

train:
  train_iters: 100000
  global_batch_size: 64

optimizer:
  optimizer: muon
  lr: 2.0e-4 # for a small model, tuning found one to four times AdamW's best rate

scheduler:
  lr_warmup_iters: 1000

ema:
  decay: 0.9999

checkpoint:
  save: runs/fast-wan-1.3b
