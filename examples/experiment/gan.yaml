defaults:
  - override /data: digits
  - override /model: custom
  - override /task: custom
  - override /optimizer: adam
  - override /scheduler: linear

model: {_target_: examples.gan.Gan}
task: {_target_: examples.gan.Adversarial, penalty: 0.1}
optimizer:
  lr: 2e-3
  betas: [0.5, 0.99]
  groups:
    - {match: critic, lr: 200%}
train: {batch_size: 64, duration: 3000}
eval: {every: 10%, at_start: true, metric: val/distance, mode: min}
log: {every: 5%}
callbacks:
  images: {_target_: examples.gan.Samples}
