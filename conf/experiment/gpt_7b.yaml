# @package _global_
# A model of the shape of Llama 2 7B on 64 GPUs, as an example for `evenstep plan --memory`.
# Its tokens are made up, and it has not been trained at this size.
defaults:
  - override /data: random_tokens
  - override /model: gpt
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /precision: bf16
  - override /parallel: fsdp
  - override /hardware: slurm_gpu

data:
  vocabulary: 32000
  context: 4096
model:
  layers: 32
  heads: 32
  width: 4096
  positions: rotary
  norm: rms
  feed_forward: swiglu
  feed_forward_width: 11008
  tie_embeddings: false
train:
  batch_size: 1024
  duration: 140e9tokens
  clip_norm: 1.0
optimizer:
  lr: 3e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
scheduler:
  warmup: 2000
  end_lr: 10%
eval:
  every: 1000
checkpoint:
  background: true
hardware:
  nodes: 8
  devices: 8
  device_memory: 80G
  micro_batch_size: auto
