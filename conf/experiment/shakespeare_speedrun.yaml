# @package _global_
# A recipe that reaches nanoGPT's published loss of 1.88 quickly. sweeps/speedrun.yaml found it.
defaults:
  - override /data: shakespeare
  - override /model: gpt
  - override /task: causal_lm
  - override /optimizer: muon
  - override /scheduler: wsd

data:
  context: 64
model:
  layers: 2
  heads: 6
  width: 96
  feed_forward: swiglu
  feed_forward_width: 256
  positions: rotary
  tie_embeddings: false
  embedding_std: 0.23
  zero_init: true
train:
  batch_size: 16
  duration: 230
  remainder: drop
optimizer:
  lr: 0.06
  adamw_lr: 0.017
  adamw_for: [head]
  momentum: 0.85
  weight_decay: 0
scheduler:
  decay: 70%
  shape: linear
log:
  every: 50
