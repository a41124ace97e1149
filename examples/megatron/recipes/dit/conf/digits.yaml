# A tiny DiT for a CPU, on 8 x 8 digits. examples/digits.py prepares them, runs this and scores the result.
precision: fp32

model:
  preset: dit-s
  num_layers: 3
  hidden_size: 96
  ffn_hidden_size: 192
  num_attention_heads: 3

dataset:
  task_encoder_seq_length: 512 # 32 digits

diffusion:
  log_sigma_mean: 0.8 # the latents repeat each grey value in 12 channels, so it takes more noise to hide

train:
  train_iters: 1500

optimizer:
  lr: 1.5e-3
  adam_beta2: 0.99

scheduler:
  lr_decay_style: linear
  lr_warmup_iters: 50

checkpoint:
  save_interval: null
