# @package _global_
# nanoGPT's recipe for a character-level GPT on a CPU.
defaults:
  - override /data: shakespeare
  - override /model: gpt
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /scheduler: cosine

data:
  context: 64
model:
  layers: 4
  heads: 4
  width: 128
train:
  batch_size: 12
  duration: 2000
  remainder: drop
  clip_norm: 1.0
optimizer:
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
scheduler:
  warmup: 100
  end_lr: 10%
eval:
  every: 500
log:
  every: 50
