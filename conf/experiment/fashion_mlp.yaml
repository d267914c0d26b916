# @package _global_
# An MLP on Fashion-MNIST.
defaults:
  - override /data: fashion_mnist
  - override /model: mlp
  - override /optimizer: adamw

model:
  hidden: [256, 128]
train:
  batch_size: 128
  duration: 10epochs
  clip_norm: 1.0
optimizer:
  lr: 1e-3
eval:
  every: 1epoch
  metric: val/accuracy
log:
  every: 100
