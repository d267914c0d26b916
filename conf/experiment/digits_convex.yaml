# @package _global_
# Logistic regression on the full batch. It has one optimum, which scikit-learn finds too.
defaults:
  - override /data: digits
  - override /model: linear
  - override /optimizer: sgd

data:
  holdout: 899
  split_seed: null
train:
  batch_size: 898
  duration: 1000
optimizer:
  lr: 1.0
  momentum: 0.95
  nesterov: true
  weight_decay: 0.0011135857461024498  # 1/898, which is scikit-learn's C=1
log:
  every: 10%
