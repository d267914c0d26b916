# @package _global_
# Two convolutions with pooling on Fashion-MNIST.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
  - override /optimizer: adamw
  - override /scheduler: cosine

model:
  channels: [32, 64]
  hidden: [128]
  dropout: 0.2
train:
  batch_size: 128
  duration: 5epochs
optimizer:
  lr: 3e-3
scheduler:
  warmup: 5%
eval:
  every: 1epoch
  metric: val/accuracy
log:
  every: 50
