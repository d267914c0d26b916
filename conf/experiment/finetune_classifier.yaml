# @package _global_
# Fine-tunes a sequence classifier on your table of texts and labels.
# Give data.path, and data.column and data.target unless they are called text and label.
defaults:
  - override /data: text
  - override /model: huggingface
  - override /task: classification
  - override /optimizer: adamw
  - override /scheduler: linear

model:
  pretrained: distilbert/distilbert-base-uncased
data:
  context: 256
train:
  batch_size: 16
  duration: 3epochs
  clip_norm: 1.0
optimizer:
  lr: 5e-5
scheduler:
  warmup: 10%
eval:
  every: 1epoch
