# What both stages and all three ways share: a Wan small enough for one CPU core.
precision: fp32

model:
  num_layers: 3
  hidden_size: 96
  ffn_hidden_size: 256
  num_attention_heads: 4

dataset:
  task_encoder_seq_length: 432  # nine frames of 48 tokens, or three clips of 144

diffusion:
  mode: pretrain

train:
  global_batch_size: 1

scheduler:
  lr_decay_style: cosine
