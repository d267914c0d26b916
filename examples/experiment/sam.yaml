defaults:
  - override /data: digits
  - override /model: mlp
  - override /task: custom
  - override /optimizer: sgd
  - override /scheduler: cosine

model: {hidden: [64]}
task: {_target_: examples.sam.Sam, rho: 0.1}
optimizer: {lr: 0.1, momentum: 0.9}
train: {batch_size: 128, duration: 30epochs}
eval: {every: 20%, at_start: true}
log: {every: 5%}
callbacks:
  sharpness: {_target_: examples.sam.Sharpness}
