# evenstep run +experiment=spirals
defaults:
  - override /model: custom
  - override /data: custom
  - override /task: classification
  - override /optimizer: adamw
  - override /scheduler: cosine

model:
  _target_: model.Net # Every other key is one of its arguments.
  inputs: 2
  classes: ${data.classes}
  width: 64
data:
  _target_: data.load
  size: 1000
  classes: 3
  noise: 0.4
train:
  batch_size: 50 # Of one optimizer step, on any number of devices.
  duration: 15epochs
optimizer:
  lr: 1e-2
scheduler:
  warmup: 10%
eval:
  every: 3epochs
  metric: val/accuracy
log:
  every: 3epochs
