# Every key that NVIDIA's DFM recipes for Wan use, in the forms in which they write them.
model:
  num_layers: 40
  hidden_size: 5120
  crossattn_emb_size: 5120
  ffn_hidden_size: 13824
  num_attention_heads: 40
  qkv_format: thd
  seq_length: 2048
  context_parallel_size: 4
  pipeline_model_parallel_size: 1
  tensor_model_parallel_size: 2
  sequence_parallel: true
  recompute_granularity: full
  recompute_method: block
  recompute_num_layers: 8
dataset: {seq_length: 2048, global_batch_size: 64, micro_batch_size: 1}
train: {global_batch_size: 64, micro_batch_size: 1, eval_iters: 0, empty_unused_memory_level: 1}
optimizer: {lr: 5e-6, min_lr: 5e-6}
scheduler: {lr_decay_style: constant, lr_warmup_iters: 0}
ddp: {use_megatron_fsdp: true, data_parallel_sharding_strategy: optim_grads_params}
dist: {use_megatron_fsdp: true}
checkpoint:
  ckpt_format: fsdp_dtensor
  load_optim: true
  load: ${oc.env:DFM_TEST_UNSET,null}
logger:
  log_interval: 1
  wandb_project: ${oc.env:DFM_TEST_UNSET,null}
  wandb_exp_name: ${oc.env:DFM_TEST_UNSET,null}
