# @package _global_
# An MLP on 8 × 8 handwritten digits. It takes seconds and needs no network.
defaults:
  - override /data: digits
  - override /model: mlp
  - override /optimizer: adamw

model:
  hidden: [128]
train:
  batch_size: 64
  duration: 20epochs
optimizer:
  lr: 1e-2
eval:
  every: 2epochs
log:
  every: 1epoch
